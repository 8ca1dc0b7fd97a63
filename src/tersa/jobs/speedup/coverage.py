"""Which classes the images show too seldom for a budget on the mean to protect them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FEWEST_OF_A_CLASS, ENOUGH_OF_A_CLASS = 8, 40
SCARCE = 0.5  # of an even share
NAMED_CLASSES = 12


@dataclass(frozen=True)
class Coverage:
    counts: np.ndarray  # of images per class, by the original's answers

    @property
    def wanted(self) -> int:
        """A class with a small share of the images could lose much of its recall, and the budget hardly notice."""
        return int(np.clip(SCARCE * self.counts.sum() / max(len(self.counts), 1), FEWEST_OF_A_CLASS, ENOUGH_OF_A_CLASS))

    @property
    def rare(self) -> list[int]:
        return np.flatnonzero(self.counts < self.wanted).tolist()

    @property
    def guarded(self) -> tuple[int, ...]:
        """Where most images are of rare classes, so are the calibration set's, and the budget allows for them."""
        return tuple(self.rare) if 2 * self.counts[self.rare].sum() < max(self.counts.sum(), 1) else ()

    def names(self, labels: Sequence[str]) -> list[str]:
        """Of the rare classes, the rarest first."""
        return [labels[index] for index in sorted(self.rare, key=self.counts.__getitem__)]

    def notes(self, labels: Sequence[str], counted: int) -> list[str]:
        if not (rare := list(zip(self.names(labels), sorted(self.counts[self.rare]), strict=True))):
            return []
        shown = rare if len(rare) <= NAMED_CLASSES else rare[:3]
        names = "; ".join(f"{name} ({count})" for name, count in shown)
        more = f"; and {len(rare) - len(shown)} more, which report.json lists" if shown != rare else ""
        return [
            f"These classes have too few images to show what they lose: {names}{more}. For the fastest model, each "
            f"needs {self.wanted} among the {counted} images that were counted."
        ]
