"""Some of a job's images, with what is known of each."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tersa.data.dataset import UNLABELLED
from tersa.data.near_copies import short_digest
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Run
from tersa.progress import track


@dataclass(frozen=True, eq=False)
class Part:
    """Each array has a row per image."""

    source: Sequence[np.ndarray]  # all of the job's pictures, as (H, W, 3) uint8
    numbers: np.ndarray  # of these, in the source
    names: np.ndarray
    labels: np.ndarray
    original: np.ndarray  # the original's outputs, which are empty until it has run
    preprocess: Preprocess
    digests: np.ndarray
    groups: np.ndarray  # the same for near-copies, in any run
    scored: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda _, outputs: outputs  # as `InferenceTask.scored`

    @classmethod
    def of(cls, pictures: Sequence[np.ndarray], preprocess: Preprocess, names: Sequence[str] = ()) -> Self:
        count = len(pictures)
        named, labels = np.array(names or [""] * count, object), np.full(count, UNLABELLED)
        digests = np.array(list(map(short_digest, pictures)), np.uint64)
        return cls(pictures, np.arange(count), named, labels, np.empty((count, 0)), preprocess, digests, digests)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray | list[int]) -> Self:
        arrays: dict[str, Any] = {name: one[rows] for name, one in vars(self).items() if isinstance(one, np.ndarray)}
        return replace(self, **arrays)

    @property
    def key(self) -> str:
        """A hash of these images, for the steps that depend on them."""
        return hashlib.sha256(self.digests.tobytes()).hexdigest()

    @property
    def pictures(self) -> list[np.ndarray]:
        return [self.source[number] for number in self.numbers]

    def pixels(self) -> np.ndarray:
        return self.preprocess.normalize(np.stack(self.pictures))

    def batch(self, size: int) -> np.ndarray:
        """Exactly `size` images, going round again if they run out."""
        return self[np.arange(size) % len(self)].pixels()

    def batches(self, size: int, title: str) -> Iterator[np.ndarray]:
        return (self[start : start + size].pixels() for start in track(range(0, len(self), size), title))

    def outputs(self, run: Run, batch: int, title: str) -> np.ndarray:
        return np.concatenate([self.scored(pixels, run(pixels)) for pixels in self.batches(batch, title)])
