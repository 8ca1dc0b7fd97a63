"""What a certificate asks of a task's budget, and the options that set one."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from tersa.certify.bounds import Condition
from tersa.data.dataset import UNLABELLED
from tersa.measure.intervals import Estimate
from tersa.options import check_ranges

Tolerance = dict[str, float]  # the limits of a budget, by their keywords
Quality = dict[str, Estimate]

HIGHEST_LIMITS = {"max_drop": 100, "max_distance": 2, "min_cosine": 1, "min_neighbours": 1, "min_recall": 1}
EXACT = 1e-4  # stands in for a budget of zero, as a divisor


def named_limits(arguments: dict[str, Any]) -> Tolerance:
    """Picks the limits that the user named from a job's arguments, and refuses one that is out of range."""
    named = {name: arguments[name] for name in HIGHEST_LIMITS if arguments[name] is not None}
    check_ranges(**{name: (value, HIGHEST_LIMITS[name]) for name, value in named.items()})
    return named


class Budget(Protocol):
    """How much a faster model may differ from the original. Arrays have a row per image."""

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        """A figure steady enough to compare two candidates on a few images."""

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        """About what share of the budget is used. It guides the search, and never decides."""

    def conditions(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Condition]:
        """What the certificate must show."""

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        """Other figures to report."""

    def can_fail(self, original: np.ndarray) -> bool:
        """Whether any outputs at all would break it."""

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        """The images whose answer changed, worst first."""


class LabelledBudget(Budget, Protocol):
    """On accuracy, which labels can show. What changes in an image with none counts as lost."""

    @property
    def max_drop(self) -> float: ...

    def allowed_changes(self, original: np.ndarray) -> float:
        """The share of the images whose answer may be wholly wrong."""

    def decisions(self, outputs: np.ndarray) -> np.ndarray:
        """Returns the answers, in the form of labels."""


@runtime_checkable
class DecisionBudget(LabelledBudget, Protocol):
    """On decisions, of which a model can be more or less sure. So a stage can answer the images that it is sure of."""

    @property
    def multilabel(self) -> bool: ...

    def gaps(self, logits: np.ndarray, answering: np.ndarray) -> np.ndarray:
        """Returns by how much these logits back another model's answers. It is negative where they differ."""

    def disputed(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Marks each image and output on which the models differ, with no label to say which is right."""


@dataclass(frozen=True)
class ClassMeanBudget:
    """What the budgets on masks and on boxes share. The outputs have the form of labels already."""

    max_drop: float

    def can_fail(self, original: np.ndarray) -> bool:
        return self.max_drop < 100

    def allowed_changes(self, original: np.ndarray) -> float:
        return self.max_drop / 100

    def decisions(self, outputs: np.ndarray) -> np.ndarray:
        return outputs


def is_known(labels: np.ndarray) -> np.ndarray:
    """A missing class is UNLABELLED, and a missing value or pixel is NaN."""
    return ~np.isnan(labels) if labels.dtype.kind == "f" else labels != UNLABELLED


def labelled(labels: np.ndarray) -> np.ndarray:
    """For each image, whether it has any label."""
    return np.asarray(is_known(labels).any(tuple(range(1, labels.ndim))))


def presumed(original: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each label or, where there is none, the original's answer."""
    return np.where(is_known(labels), labels, original)


def truth_of(original: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """As `presumed`, but the pixels that a true map leaves out stay unknown."""
    if labels.ndim < 3:
        return presumed(original, labels)
    return np.where(is_known(labels).any((1, 2), keepdims=True), labels, original)


def decision_losses(before: np.ndarray, after: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A changed decision counts as lost, until a label says otherwise."""
    return np.where(labels == UNLABELLED, before != after, (before == labels) * 1 - (after == labels))
