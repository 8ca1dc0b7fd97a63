"""Some of a job's images, with what is known of each."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias, cast

import numpy as np

from tersa.data.boxes.canvas import at_own_size
from tersa.data.near_copies import short_digest
from tersa.data.spool import Spool
from tersa.models.outputs import check_finite
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Run
from tersa.progress import track

Reference: TypeAlias = Callable[["ImageSet"], np.ndarray]  # gives the original's outputs for some images
LabelReader: TypeAlias = Callable[[list[int], "ImageSet"], np.ndarray]  # for the images at these rows of a list


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Each array has a row per image. It has no labels."""

    source: Sequence[np.ndarray]  # the pictures, as (H, W, 3) uint8
    numbers: np.ndarray  # of these, in the source, as the original's own library decodes them
    fast: np.ndarray  # the same under the target's `FastDecoding`, which changes only some JPEGs
    names: np.ndarray
    original: np.ndarray  # the original's outputs, which are empty until it has run
    preprocess: Preprocess
    digests: np.ndarray
    groups: np.ndarray  # the same for near-copies, in any run
    scored: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda _, outputs: outputs  # as `InferenceTask.scored`
    fast_decoding: bool = False  # whether a model gets the `fast` pictures
    off_canvas: np.ndarray | None = None  # each picture itself, if the original's library gives it another size
    own_sizes: bool = False  # whether a model gets those at that size

    @classmethod
    def of(cls, pictures: Sequence[np.ndarray], preprocess: Preprocess, names: Sequence[str] = (), **rest: Any) -> Self:
        count = len(pictures)
        numbers, named = np.arange(count), np.array(names or [""] * count, object)
        digests = np.array(list(map(short_digest, pictures)), np.uint64)
        return cls(pictures, numbers, numbers, named, np.empty((count, 0)), preprocess, digests, digests, **rest)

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
    def has_fast(self) -> np.ndarray:
        """Whether fast decoding changes each picture."""
        return self.fast != self.numbers

    @property
    def input_digests(self) -> np.ndarray:
        """They tell apart the two decodings of a picture, too."""
        return self.digests ^ (self.has_fast & self.fast_decoding).astype(np.uint64)

    def picture(self, row: int) -> np.ndarray:
        return self.source[(self.fast if self.fast_decoding else self.numbers)[row]]

    @property
    def pictures(self) -> list[np.ndarray]:
        return [self.picture(row) for row in range(len(self))]

    def decoded(self, fast: bool) -> Self:
        return replace(self, fast_decoding=fast)

    def for_the_original(self) -> Self:
        return replace(self, own_sizes=True)

    @property
    def fit_the_canvas(self) -> bool:
        return self.off_canvas is None or all(picture is None for picture in self.off_canvas)

    def answered_by(self, reference: Reference) -> Self:
        """Adds the original's outputs."""
        return replace(self, original=self.checked(reference(self), "The model's own"))

    def checked(self, outputs: np.ndarray, whose: str) -> np.ndarray:
        """Refuses outputs that are not finite, and names the image."""
        for name, output in zip(self.names, outputs, strict=True):
            check_finite(output, f"{whose} output for {name}")
        return outputs

    def detached(self) -> "ImageSet":
        """A copy from which no other picture, and no label, can be reached."""
        spool, kept = Spool(self.preprocess.crop, self.preprocess.layers), np.union1d(self.numbers, self.fast)
        for number in kept:
            spool.append(self.source[number])
        numbers, fast = np.searchsorted(kept, [self.numbers, self.fast])
        known = self.names, self.original, self.preprocess, self.digests, self.groups, self.scored
        return ImageSet(spool, numbers, fast, *known, off_canvas=self.off_canvas)

    def pixels(self) -> np.ndarray:
        return self.preprocess.normalize(np.stack(self.pictures))

    def batch(self, size: int) -> np.ndarray:
        """Exactly `size` images, going round again if they run out."""
        return self[np.arange(size) % len(self)].pixels()

    def batches(self, size: int, title: str) -> Iterator[np.ndarray]:
        return (some.pixels() for some in self.subsets(size, title))

    def subsets(self, size: int, title: str) -> Iterator[Self]:
        return (self[start : start + size] for start in track(range(len(self)), title, "images") if start % size == 0)

    def outputs(self, run: Run, batch: int, title: str) -> np.ndarray:
        return np.concatenate([some.in_one_batch(run) for some in self.subsets(batch, title)])

    def in_one_batch(self, run: Run) -> np.ndarray:
        """The original's pixels choose which parts of a map are scored, so that all models are scored on the same."""
        pixels = self.pixels()
        outputs = self._at_own_sizes(run, pixels) if self.own_sizes and not self.fit_the_canvas else run(pixels)
        return self.scored(self.decoded(False).pixels() if self.fast_decoding else pixels, outputs)

    def _at_own_sizes(self, run: Run, pixels: np.ndarray) -> np.ndarray:
        pairs = zip(pixels, cast(np.ndarray, self.off_canvas), strict=True)
        return np.stack(
            [run(x[None])[0] if own is None else at_own_size(run, own, self.preprocess) for x, own in pairs]
        )


@dataclass(frozen=True, eq=False)
class LabelledImages(ImageSet):
    """Only the certificate, and what reports on it, gets these."""

    labels: np.ndarray = field(kw_only=True)
    splits: np.ndarray = field(kw_only=True)  # of the user's folder: "train", "validation", "test" or None
