"""Small classes. A budget on the mean would hardly notice if one lost its recall, so each has its own condition."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from tersa.certify.bounds import CONFIDENCE, Condition
from tersa.certify.budget import EXACT, Budget, DecisionBudget, decision_losses, presumed
from tersa.data.dataset import UNLABELLED
from tersa.lazy import scipy
from tersa.measure.paired import clopper_pearson_bound

RECALL_BUDGET = 5  # times the budget: the points of recall that a small class may lose
MILD = 0.1  # of the budget: the most that dropping tokens may spend, where a small class has too few images
BY_CHANCE = 0.01  # that any of several even classes is taken to be surely small
NAMED_CLASSES = 12
ONLY_MILD, NO_TRAINING = "there is no draft, and few tokens are dropped", "no draft is trained"
NO_CONDITION = "they have no condition of their own"
ADVISED = 3  # times the images that can just show a class's condition, as only about half of those given calibrate


def class_names(labels: Sequence[str]) -> Sequence[str]:
    """A lone yes-or-no output has two classes."""
    return (f"not {labels[0]}", labels[0]) if len(labels) == 1 else labels


def memberships(decisions: np.ndarray, classes: int) -> np.ndarray:
    """For each image and class: 1 or 0, or UNLABELLED. `decisions` are a model's, or labels."""
    if decisions.ndim == 2 and decisions.shape[1] > 1:
        return decisions
    column = decisions.reshape(-1, 1)
    return np.where(column == UNLABELLED, np.int8(UNLABELLED), column == np.arange(classes))


def even_share_by_chance(total: int, classes: int) -> int:
    """About the fewest of this total that any of so many even classes gets. It is 0 if one could well be absent."""
    return int(scipy.stats.binom.ppf(BY_CHANCE / classes, total, 1 / classes))


@dataclass(frozen=True)
class Coverage:
    """Which classes are small, and which of those have too few images to show what they lose."""

    names: Sequence[str]
    counts: np.ndarray  # of images per class
    images: int  # among which they were counted
    limit: float  # on the drop in a small class's recall, in points
    calibrating: int | None  # the size of the calibration set, if they were counted outside it
    other_cure: ClassVar[str] = ", or to an even share"

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        budget: Budget,
        original: np.ndarray,
        labels: np.ndarray | None = None,
        calibrating: int | None = None,
    ) -> Self:
        """Counts by the original's outputs, where no label says otherwise."""
        if not isinstance(budget, DecisionBudget):
            return cls((), np.zeros(0, np.int64), len(original), math.inf, calibrating)
        names, decisions = class_names(names), budget.decisions(original)
        counts = memberships(decisions if labels is None else presumed(decisions, labels), len(names)).sum(0)
        return cls(names, counts, len(original), RECALL_BUDGET * budget.max_drop, calibrating)

    @cached_property
    def needed(self) -> int:
        """The fewest images of a class that can show its condition. A limit of all of its recall needs none."""
        share = max(self.limit, EXACT) / 100
        return math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - share)) if share < 1 else 0

    @cached_property
    def small(self) -> list[int]:
        """Those with under half of an even share, the smallest first."""
        if not self.needed:
            return []
        small = np.flatnonzero(2 * len(self.counts) * self.counts < self.counts.sum())
        return sorted(small.tolist(), key=self.counts.__getitem__)

    @cached_property
    def lacking(self) -> list[int]:
        """The small classes that have too few calibration images. No draft is trained beside one."""
        scale = (self.calibrating or self.images) / self.images
        return [index for index in self.small if scale * self.counts[index] < self.needed]

    @property
    def shown(self) -> list[int]:
        """The small classes that have images enough for a condition of their own."""
        return [index for index in self.small if index not in self.lacking]

    @cached_property
    def overlooked(self) -> bool:
        """Whether one of those is small and lacking beyond doubt. Then only a mild model may ship.

        Among a thousand classes, most are absent from a few hundred images by chance alone, so none stands out.
        """
        if not (lacking := self.lacking):
            return False
        by_chance = even_share_by_chance(self.counts.sum(), len(self.counts))
        return self.surely_lacks(lacking[0]) and bool(self.counts[lacking[0]] < by_chance)

    def surely_lacks(self, index: int, multiple: float = 1) -> bool:
        count = int(self.counts[index])
        at_most = (
            self.calibrating * clopper_pearson_bound(count, self.images, CONFIDENCE) if self.calibrating else count
        )
        return at_most < multiple * self.needed

    @property
    def suspects(self) -> list[int]:
        """The classes that can show a budget to be broken. However few its images, one can show a loss of recall."""
        return self.small

    def is_learnable(self, more_images: int) -> bool:
        """Whether a draft would see every class, among these images and so many more."""
        examples = round(self.counts.sum() * (1 + more_images / self.images))
        return not len(self.counts) or even_share_by_chance(examples, len(self.counts)) > 0

    def conditions(
        self, classes: list[int], before: np.ndarray, after: np.ndarray, labels: np.ndarray
    ) -> list[Condition]:
        """The drop in each one's recall, from two models' decisions."""
        if not classes:
            return []
        before, after, labels = (memberships(x, len(self.names))[:, classes] for x in (before, after, labels))
        losses, members = 100.0 * decision_losses(before, after, labels), presumed(before, labels) == 1
        return [
            Condition(
                "recall_drop", own[rows], self.limit, 100, counted=True, subject=self.names[index], secondary=True
            )
            for index, own, rows in zip(classes, losses.T, members.T, strict=True)
        ]

    @property
    def lacking_names(self) -> list[str]:
        return [self.names[index] for index in self.lacking]

    def note(self, effect: str) -> str:
        """Names the classes that lack images, says what follows, and how many to bring."""
        lacking, reason = self.lacking, f"have too few images to show what they lose, so {effect}"
        if len(lacking) > NAMED_CLASSES:
            return f"{len(lacking):,} classes {reason}."
        names = "; ".join(f"{self.names[index]} ({self.counts[index]})" for index in lacking)
        return (
            f"These small classes {reason}: {names}. The counts are among {self.images:,} of the images. Bring each "
            f"class up to {ADVISED * self.needed:,} images{self.other_cure}."
        )


@dataclass(frozen=True)
class EveryClass(Coverage):
    """For a mean over the classes. Any one can be lost in that, so each has a condition of its own."""

    classes: list[int]  # that the mean is over
    ceilings: np.ndarray  # each one's loss on an image that is wholly wrong, in multiples of its whole figure
    has_labels: np.ndarray  # for each; only labels make a claim on a class
    other_cure = ""

    @cached_property
    def small(self) -> list[int]:
        return sorted(self.classes, key=self.counts.__getitem__) if self.needed else []

    @cached_property
    def lacking(self) -> list[int]:
        scale = (self.calibrating or self.images) / self.images
        return [index for index in self.small if scale * self.counts[index] < self.needed * self.ceilings[index]]

    @cached_property
    def overlooked(self) -> bool:
        if not (claimed := [index for index in self.lacking if self.has_labels[index]]):
            return False
        return not self.calibrating or self.surely_lacks(claimed[0])

    @property
    def suspects(self) -> list[int]:
        """A ratio's spread does not show in a few images."""
        return self.shown

    def is_learnable(self, more_images: int) -> bool:
        return not any(self.surely_lacks(index, self.ceilings[index]) for index in self.lacking)
