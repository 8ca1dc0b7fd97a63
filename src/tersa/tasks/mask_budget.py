"""A segmenter's budget, in points of mean IoU. In an image with no true mask, the original's is taken as the truth."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tersa.certify.bounds import Condition, ratio_losses
from tersa.certify.budget import EXACT, ClassMeanBudget, Quality, is_known, labelled, truth_of
from tersa.certify.classes import EveryClass
from tersa.measure.intervals import mean_estimate
from tersa.measure.overlap import Overlap

STRAY = 1e-3  # of all pixels; a class with far fewer hardly guides the search


@dataclass(frozen=True)
class MaskBudget(ClassMeanBudget):
    """The mean is over the classes in the truth, and each is pooled over all of the images."""

    classes: int

    def overlap(self, original: np.ndarray, new: np.ndarray) -> Overlap:
        overlap = overlap_of(original, new, self.classes)
        return overlap.only(overlap.expected.sum(0) > 0)

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        """Masks move in step with the error in the logits, so it is their squares that add up."""
        overlap = self.overlap(original, new)
        wrong, union = (overlap.union - overlap.shared).sum(0), overlap.union.sum(0)
        return float((wrong / (union + STRAY * original.size)).mean() ** 2)

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        return 100 * math.sqrt(self.distortion(original, new)) / max(self.max_drop, EXACT)

    def conditions(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Condition]:
        """An image that is wholly wrong costs more if it is one of the few that show a class, or shows much of it."""
        drops = class_drops(original, new, labels, self.classes).values()
        every_class = np.mean([100 * misplacing(one.iou) for one in drops])
        worst = max(every_class, max(one.worst for one in drops) / len(drops))
        return [Condition("iou_drop", np.mean([one.losses for one in drops], 0), self.max_drop, float(worst))]

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        overlap = self.overlap(original, new)
        same = mean_estimate(overlap.shared.sum(1) / original[0].size)
        quality = {"mean_iou": overlap.mean_iou(), "same_pixels": same}
        if (known := labelled(labels)).any():
            original, new, labels = original[known], new[known], labels[known]
            quality["true_iou_drop"] = mean_estimate(self.conditions(original, new, labels)[0].losses)
            quality["original_true_iou"] = self.overlap(labels, original).mean_iou()
            quality["true_iou"] = self.overlap(labels, new).mean_iou()
        return quality

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        ious = image_iou(overlap_of(original, new, self.classes))
        return [int(index) for index in np.argsort(ious, kind="stable") if ious[index] < 1]


@dataclass(frozen=True)
class MaskCoverage(EveryClass):
    def conditions(
        self, classes: list[int], before: np.ndarray, after: np.ndarray, labels: np.ndarray
    ) -> list[Condition]:
        drops = class_drops(before, after, labels, len(self.names))
        return [
            Condition("class_iou_drop", drop.losses, self.limit, drop.worst, subject=self.names[index], secondary=True)
            for index in classes
            for drop in [drops[index]]
        ]


class ClassDrop(NamedTuple):
    losses: np.ndarray  # whose mean is its drop in IoU
    iou: float  # the original's
    worst: float  # the loss of a usual image of it in which it is misplaced, or of the largest in which it is missed


def class_drops(original: np.ndarray, new: np.ndarray, labels: np.ndarray, classes: int) -> dict[int, ClassDrop]:
    """For each class in the truth."""
    truth = truth_of(original, labels) if labelled(labels).any() else original
    before, after, drops = overlap_of(truth, original, classes), overlap_of(truth, new, classes), {}
    for index in np.flatnonzero(before.expected.sum(0)).tolist():
        old, now = (ratio_losses(one.shared[:, index], one.union[:, index]) for one in (before, after))
        misplaced = misplacing(old.mean()) / (before.expected[:, index] > 0).mean()
        missed = before.shared[:, index].max() / before.union[:, index].mean()
        drops[index] = ClassDrop(100 * (old - now), float(old.mean()), 100 * float(max(misplaced, missed)))
    return drops


def misplacing(iou: Any) -> Any:
    """An image's loss, in whole IoUs, if its right pixels all move to wrong places. It is never taken as below one."""
    return np.maximum(iou * (1 + iou), 1)


def overlap_of(expected: np.ndarray, found: np.ndarray, classes: int) -> Overlap:
    """Counts the pixels whose expected class is known."""
    masks = zip(expected, np.nan_to_num(found), is_known(expected), strict=True)
    return Overlap.stacked([Overlap.of(true[known], other[known], classes) for true, other, known in masks])


def image_iou(overlap: Overlap) -> np.ndarray:
    """For each image, the mean over the classes in either of its masks."""
    return (overlap.shared / np.maximum(overlap.union, 1)).sum(1) / (overlap.union > 0).sum(1)
