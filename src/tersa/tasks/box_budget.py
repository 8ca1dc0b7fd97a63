"""A detector's budget, in points of mAP50. In an image with no labels, the original's confident boxes are the truth."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tersa.certify.bounds import Condition
from tersa.certify.budget import EXACT, ClassMeanBudget, Quality, labelled, truth_of
from tersa.certify.classes import EveryClass
from tersa.measure.box_matches import WAVERING, Matches, Precision, class_counts, overlaps, scoring
from tersa.measure.intervals import mean_estimate
from tersa.models.network_spec import LABEL, LABELLED, SCORE

COMMON = 0.05  # of the images; a class with no labels that is in fewer counts for less


class ClassDrop(NamedTuple):
    """The arrays have a value for each image."""

    before: np.ndarray  # whose mean is the original's AP, and whose spread is its error
    after: np.ndarray
    shares: np.ndarray  # of the original's AP
    present: np.ndarray

    @property
    def losses(self) -> np.ndarray:
        return 100 * (self.before - self.after)

    @property
    def worst(self) -> float:
        """The loss of a usual image whose boxes are all misplaced, or of the usual box's image if that is missed."""
        value, count = self.shares.sum(), len(self.shares)
        misplaced = max(2 * value, 1) * count / max(self.present.sum(), 1)
        return 100 * float(max(misplaced, count * (self.shares**2).sum() / max(value, EXACT)))


@dataclass(frozen=True)
class Comparison:
    """Two models' boxes against one truth."""

    truth: np.ndarray
    original: np.ndarray
    new: np.ndarray
    budget: "BoxBudget"

    @cached_property
    def before(self) -> Matches:
        return Matches.of(self.truth, self.original, self.budget.min_score, self.budget.classes)

    @cached_property
    def after(self) -> Matches:
        return Matches.of(self.truth, self.new, self.budget.min_score, self.budget.classes)

    @cached_property
    def has_labels(self) -> np.ndarray:
        """For each class."""
        return class_counts(self.truth, LABELLED, self.budget.classes).sum(0) > 0

    @cached_property
    def added(self) -> np.ndarray:
        """(images, classes): the new model's confident boxes that match none."""
        return self.after.counts(~self.after.hits & (self.after.scores >= self.budget.min_score))

    @cached_property
    def lost(self) -> np.ndarray:
        """The true boxes that it does not find, at any score."""
        return self.after.truths - self.after.counts(self.after.hits)

    @cached_property
    def classes(self) -> dict[int, ClassDrop]:
        """A class with no labels is also present where the new model adds it. If it is nowhere else, it is all lost."""
        present = (self.before.truths > 0) | ((self.added > 0) & ~self.has_labels)
        zeros, drops = np.zeros(len(present)), {}
        for label in np.flatnonzero(present.any(0)).tolist():
            drops[label] = ClassDrop(zeros + 1, zeros, zeros, present[:, label])
            if images := int(np.count_nonzero(self.before.truths[:, label])):
                old, now = self.before.precision(label), self.after.precision(label)
                values = _pseudo_values(old, images), _pseudo_values(now, images)
                drops[label] = ClassDrop(*values, old.shares, present[:, label])
        return drops

    @cached_property
    def mean(self) -> ClassDrop:
        """Over the classes, by the delta method. Which classes are present is left to chance too."""

        def weighted(values: np.ndarray) -> np.ndarray:
            means = values.mean(1)
            return (weights @ values + (means - weights @ means / weights.sum()) @ changes) / weights.sum()

        if not self.classes:
            return ClassDrop(*np.zeros((4, len(self.truth))))
        before, after, shares, present = map(np.array, zip(*self.classes.values(), strict=True))
        full = np.where(self.has_labels[list(self.classes)], 1, max(COMMON * len(self.truth), 1))
        counts = present.sum(1) / full
        weights = counts.clip(max=1)
        changes = (counts <= 1)[:, None] * (len(self.truth) * present / full[:, None] - counts[:, None])
        return ClassDrop(weighted(before), weighted(after), weights @ shares / weights.sum(), present.sum(0) > 0)


def _pseudo_values(precision: Precision, images: int) -> np.ndarray:
    """As a jackknife would, they allow for the few `images` that a class may be in."""
    return precision.value + len(precision.shares) * precision.influences * images / max(images - 1, 1)


@dataclass(frozen=True)
class BoxBudget(ClassMeanBudget):
    min_score: float  # from which a box is confident
    classes: int

    def compared(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray | None = None) -> Comparison:
        return Comparison(original if labels is None else truth_of(original, labels), original, new, self)

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        """How far each model's boxes are from the other's, in place and in score."""
        pairs = [*zip(original, new, strict=True), *zip(new, original, strict=True)]
        scores, moves = np.concatenate(
            [_moves(scoring(one, WAVERING * self.min_score), other) for one, other in pairs], 1
        )
        return float(scores @ moves**2 / max(scores.sum(), EXACT))

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(self.compared(original, new).mean.losses.mean()) / max(self.max_drop, EXACT)

    def conditions(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Condition]:
        drop = self.compared(original, new, labels).mean
        return [Condition("map_drop", drop.losses, self.max_drop, drop.worst)]

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        alone = self.compared(original, new)
        quality = {"map_drop": mean_estimate(alone.mean.losses), "lost_boxes": mean_estimate(alone.lost.sum(1))}
        quality["added_boxes"] = mean_estimate(alone.added.sum(1))
        if (known := labelled(labels)).any():
            true = self.compared(original[known], new[known], labels[known]).mean
            quality["true_map_drop"] = mean_estimate(true.losses)
            quality["original_true_map"] = mean_estimate(true.before).within(0, 1)
            quality["true_map"] = mean_estimate(true.after).within(0, 1)
        return quality

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        alone = self.compared(original, new)
        changes = (alone.lost + alone.added).sum(1)
        return [int(index) for index in np.argsort(-changes, kind="stable") if changes[index]]


def _moves(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Two rows: each box's score, and from 0 to 1 how unlike it the most alike of the others is."""
    alike = overlaps(rows, others) * (1 - abs(rows[:, None, SCORE] - others[:, SCORE]))
    return np.stack([rows[:, SCORE], 1 - (alike * (rows[:, None, LABEL] == others[:, LABEL])).max(1)])


@dataclass(frozen=True)
class BoxCoverage(EveryClass):
    budget: BoxBudget

    def conditions(
        self, classes: list[int], before: np.ndarray, after: np.ndarray, labels: np.ndarray
    ) -> list[Condition]:
        drops = self.budget.compared(before, after, labels).classes
        return [
            Condition("class_ap_drop", drop.losses, self.limit, drop.worst, subject=self.names[index], secondary=True)
            for index in classes
            if (drop := drops.get(index))
        ]
