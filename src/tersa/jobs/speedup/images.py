"""Some of a job's images, with what is known of each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tersa.data.dataset import UNLABELLED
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
    scored: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda _, outputs: outputs  # as `InferenceTask.scored`

    @classmethod
    def of(cls, pictures: Sequence[np.ndarray], preprocess: Preprocess, names: Sequence[str] = ()) -> Self:
        count = len(pictures)
        named = np.array(names or [""] * count, object)
        return cls(pictures, np.arange(count), named, np.full(count, UNLABELLED), np.empty((count, 0)), preprocess)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray | list[int]) -> Self:
        arrays = {name: getattr(self, name)[rows] for name in ("numbers", "names", "labels", "original")}
        return replace(self, **arrays)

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
