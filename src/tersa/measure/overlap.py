"""Intersection over union, for maps with a class at each pixel."""

from typing import NamedTuple, Self

import numpy as np

from tersa.measure.intervals import CONFIDENCE, RESAMPLES, Estimate


class Overlap(NamedTuple):
    """Counts of pixels, with a row per image and a column per class."""

    shared: np.ndarray
    expected: np.ndarray
    found: np.ndarray

    @classmethod
    def of(cls, expected: np.ndarray, found: np.ndarray, classes: int) -> Self:
        """Counts the pixels of one image's two maps."""
        expected, found = expected.astype(np.intp).ravel(), found.astype(np.intp).ravel()
        return cls(*(np.bincount(x, minlength=classes)[None] for x in (expected[expected == found], expected, found)))

    @classmethod
    def stacked(cls, images: list["Overlap"]) -> Self:
        return cls(*map(np.concatenate, zip(*images, strict=True)))

    @property
    def union(self) -> np.ndarray:
        return self.expected + self.found - self.shared

    def only(self, classes: np.ndarray) -> Self:
        return type(self)(*(counts[:, classes] for counts in self))

    def by_class(self) -> list[float | None]:
        """Returns each class's IoU, pooled over the images. One with no pixels has none."""
        pairs = zip(self.shared.sum(0).tolist(), self.union.sum(0).tolist(), strict=True)
        return [shared / union if union else None for shared, union in pairs]

    def mean_iou(self) -> Estimate:
        """Each class is pooled over the images, and one with no pixels is left out. The images are bootstrapped."""

        def weighted(weights: np.ndarray) -> float:
            union = weights @ unions
            present = union > 0
            return float(((weights @ self.shared)[present] / union[present]).mean()) if present.any() else np.nan

        unions = self.union.astype(np.float64)
        count = len(self.shared)
        random = np.random.default_rng(0)
        draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
        low, high = np.nanquantile(list(map(weighted, draws)), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        return Estimate(weighted(np.ones(count)), float(low), float(high))
