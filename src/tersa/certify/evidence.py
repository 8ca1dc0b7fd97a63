"""The images that certify, opened: what they show of a model's outputs."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from tersa.certify.bounds import Certificate, Condition
from tersa.certify.budget import Budget, DecisionBudget, LabelledBudget, Quality, labelled, truth_of
from tersa.certify.classes import Coverage
from tersa.certify.copies import one_of_each_group
from tersa.certify.images import LabelledImages
from tersa.certify.splits import CalibrationSet
from tersa.certify.task import Task
from tersa.data.dataset import UNLABELLED
from tersa.models.outputs import is_finite

CHANGED_PICTURES = 24

Disputes = dict[int, np.ndarray]  # by image: for each output, whether a label must decide it


@dataclass(frozen=True)
class Evidence:
    task: Task
    budget: Budget
    images: LabelledImages  # with their near-copies
    independent: np.ndarray  # the rows that count as images of their own

    @classmethod
    def of(cls, calibration: CalibrationSet, budget: Budget) -> Self:
        """Opens the calibration set. Nothing may be fitted or ordered after this."""
        images = calibration._images
        return cls(calibration.task, budget, images, one_of_each_group(images))

    @cached_property
    def coverage(self) -> Coverage:
        images = self.images[self.independent]
        return self.task.coverage(self.budget, images.original, images.labels)

    @property
    def readings(self) -> list[np.ndarray]:
        """The rows on which the budget must hold. Near-copies add no confidence, and yet they hide no loss."""
        every = np.arange(len(self.images))
        return [self.independent] if len(self.independent) == len(every) else [self.independent, every]

    def allows(self, mild: bool) -> bool:
        """Where a small class has too few images for its own condition, only a mild model may be certified."""
        return mild or not self.coverage.overlooked

    def is_exact(self, outputs: np.ndarray) -> bool:
        """Whether these are the original's outputs, up to rounding."""
        return self.task.same_up_to_rounding(self.images.original, outputs)

    def certificate(self, outputs: np.ndarray, labels: np.ndarray | None = None) -> Certificate:
        """Bounds the loss of these outputs. If one is not finite, no budget holds."""
        if not is_finite(outputs):
            conditions = self.certificate(self.images.original).conditions
            return Certificate([replace(one, losses=np.full(len(one.losses), math.inf)) for one in conditions])
        by_reading = (self.conditions(outputs, rows, self.coverage.shown, labels) for rows in self.readings)
        return Certificate([max(alike, key=lambda one: one.bound) for alike in zip(*by_reading, strict=True)])

    def conditions(
        self, outputs: np.ndarray, rows: np.ndarray, classes: list[int], labels: np.ndarray | None = None
    ) -> list[Condition]:
        """The budget's own on these rows, and one for each of these classes."""
        labels = (self.images.labels if labels is None else labels)[rows]
        before, after = self.images.original[rows], outputs[rows]
        conditions = self.budget.conditions(before, after, labels)
        if classes:
            budget = cast(LabelledBudget, self.budget)
            conditions += self.coverage.conditions(classes, budget.decisions(before), budget.decisions(after), labels)
        return conditions

    def at_best(self, outputs: np.ndarray) -> Certificate:
        """Returns the certificate that there would be if every missing label sided with these outputs."""
        if not self.task.drafts:
            return self.certificate(outputs)
        answers = cast(LabelledBudget, self.budget).decisions(outputs)
        return self.certificate(outputs, truth_of(answers, self.images.labels))

    def disputes(self, outputs: np.ndarray) -> Disputes:
        """Finds the changed answers that no label decides."""
        if not isinstance(self.budget, DecisionBudget):
            return {}
        disputed = self.budget.disputed(self.images.original, outputs, self.images.labels)
        return {int(row): disputed[row] for row in np.flatnonzero(disputed.any(1))}

    def disagreement(self, outputs: np.ndarray) -> float | None:
        """Where true maps or values speak for the changes, a bound on what those would cost with none."""
        if self.task.decides or not labelled(self.images.labels).any():
            return None
        return self.conditions(outputs, self.independent, [], self.task.unlabelled(len(outputs)))[0].bound

    def changed(self, outputs: np.ndarray) -> list[int]:
        return self.budget.changed(self.images.original, outputs)

    def quality(self, outputs: np.ndarray) -> Quality:
        return self.budget.quality(self.images.original, outputs, self.images.labels)

    def described(self, certificate: Certificate, changed: list[int]) -> dict[str, Any]:
        """Describes a certificate for a report, without its verdict."""
        count = int(labelled(self.images.labels[changed]).sum())
        counted = count if self.task.decides else labelled(self.images.labels).any()
        return certificate.described() | {
            "evidence": "labels" if counted else "outputs",
            "images": len(self.images),
            "independent_images": len(self.independent),
            "changed": len(changed),
            "changed_labelled": count,
        }

    def changes(self, outputs: np.ndarray, changed: list[int]) -> list[dict[str, Any]]:
        """Describes each changed answer, for the private report."""

        def label(row: int) -> str | None:
            return task.classes[images.labels[row]] if task.classes and images.labels[row] != UNLABELLED else None

        task, images = self.task, self.images
        return [
            {"file": images.names[row]}
            | ({"label": label(row)} if task.labels else {})
            | task.change(images.original[row], outputs[row])
            for row in changed
        ]

    def changed_pictures(self, outputs: np.ndarray, changed: list[int]) -> list[np.ndarray]:
        """Returns the pictures of the largest changes."""
        most = changed[:CHANGED_PICTURES]
        return list(map(self.task.shown, self.images[most].pictures, self.images.original[most], outputs[most]))
