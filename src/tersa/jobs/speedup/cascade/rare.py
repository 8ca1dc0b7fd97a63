"""Classes that the images show too seldom. A budget on the mean would hardly notice if one lost its recall."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tersa.jobs.speedup.images import Part
from tersa.tasks.base import InferenceTask

FEWEST_OF_A_CLASS, ENOUGH_OF_A_CLASS = 20, 100
NAMED_CLASSES = 12


@dataclass(frozen=True)
class Coverage:
    counts: np.ndarray  # of images per class, by the original's answers

    @classmethod
    def of(cls, task: InferenceTask, images: Part) -> Self:
        return cls(task.counts(images.original) if images else np.zeros(0))

    @property
    def wanted(self) -> int:
        """Half of an even share."""
        even = self.counts.sum() / max(len(self.counts), 1)
        return int(np.clip(even / 2, FEWEST_OF_A_CLASS, ENOUGH_OF_A_CLASS))

    @property
    def rare(self) -> list[int]:
        """The rarest first. No draft can learn them."""
        return sorted(np.flatnonzero(self.counts < self.wanted).tolist(), key=self.counts.__getitem__)

    @property
    def overlooked(self) -> bool:
        """Whether the budget would not show their loss. It does where most of the images are of rare classes."""
        return bool(self.rare) and 2 * self.counts[self.rare].sum() < max(self.counts.sum(), 1)

    def topped_up(self) -> "Coverage":
        """Adds the fewest images that leave no class rare."""
        return Coverage(np.maximum(self.counts, self.wanted)).topped_up() if self.rare else self

    def notes(self, labels: Sequence[str], most_images: int) -> list[str]:
        if not (rare := self.rare):
            return []
        shown = rare if len(rare) <= NAMED_CLASSES else rare[:2]
        names = "; ".join(f"{labels[index]} ({self.counts[index]})" for index in shown)
        more = f"; and {len(rare) - len(shown)} more, which report.json lists" if shown != rare else ""
        effect = "there is no draft, and few tokens are dropped" if self.overlooked else "no draft is trained"
        note = f"These classes have too few images to show what they lose, so {effect}: {names}{more}."
        if (enough := self.topped_up()).counts.sum() > most_images:
            return [note]
        missing = enough.counts.sum() - self.counts.sum()
        return [f"{note} Bring each class up to {enough.wanted} images, which is {missing:,} more in all."]
