"""Whether some labels are the original's classes. Wrong ones hide a model's losses, and swapped ones make them gains.

Arrays are (images, classes), as `memberships` gives them.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tersa.lazy import scipy

FAR_ABOVE_CHANCE = 0.5  # an informedness halfway from chance to full agreement
NEAR_CHANCE = 0.25
SURELY = 3  # standard errors
BY_CHANCE = 0.01  # that right labels seem to be in another order


@dataclass(frozen=True)
class Informedness:
    """For each class: how much more often the original gives it to its own images than to the others.

    Chance gives 0, however uneven the classes are, and full agreement gives 1.
    """

    values: np.ndarray
    variances: np.ndarray
    weights: np.ndarray  # each class's share of the labels

    @classmethod
    def of(cls, labels: np.ndarray, answers: np.ndarray) -> Self:
        recall, own_variance = _share(answers == 1, labels == 1)
        false_alarms, other_variance = _share(answers == 1, labels == 0)
        counts = (labels == 1).sum(0)
        return cls(recall - false_alarms, own_variance + other_variance, counts / max(counts.sum(), 1))

    @property
    def mean(self) -> float:
        return float(self.weights @ self.values)

    @property
    def margin(self) -> float:
        return SURELY * float(self.weights**2 @ self.variances) ** 0.5

    @property
    def high(self) -> bool:
        """Whether the labels agree far above chance, and are enough to show it."""
        return self.mean >= FAR_ABOVE_CHANCE and self.mean > self.margin

    @property
    def low(self) -> bool:
        """Whether they surely do not."""
        return bool(self.weights.any()) and self.mean + self.margin < FAR_ABOVE_CHANCE

    @property
    def unrelated(self) -> np.ndarray:
        """The classes whose own labels are surely near chance, whatever the others are."""
        return np.flatnonzero(self.values + SURELY * self.variances**0.5 < NEAR_CHANCE)


def _share(hits: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's share and, by Agresti and Coull, its variance. Among no images, it is a half."""
    found, count = (hits & among).sum(0), among.sum(0)
    smoothed = (found + 2) / (count + 4)
    return np.where(count, found / np.maximum(count, 1), smoothed), smoothed * (1 - smoothed) / (count + 4)


def better_order(labels: np.ndarray, answers: np.ndarray) -> dict[int, int]:
    """Maps each class that labels name to the one that they would surely fit better. It is empty for right labels."""
    used = np.flatnonzero(((labels == 1) | (answers == 1)).any(0))
    if not len(rows := np.flatnonzero((labels[:, used] == 1).any(0))):
        return {}
    agreeing = (labels[:, used[rows]] == 1).T.astype(np.float32) @ (answers[:, used] == 1).astype(np.float32)
    as_named = rows[:, None] == np.arange(len(used))
    columns = scipy.optimize.linear_sum_assignment(agreeing + as_named / (2 * len(rows)), maximize=True)[1]
    now, then = agreeing[as_named], agreeing[np.arange(len(rows)), columns]

    # Classes that trade places are tested together, by a sign test.
    moves = scipy.sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=(len(used),) * 2)
    cycles = scipy.sparse.csgraph.connected_components(moves, directed=False)[1][rows]
    for_it, against_it = (np.bincount(cycles, counts) for counts in (then, now))
    sure = scipy.stats.binom.cdf(against_it, for_it + against_it, 0.5) < BY_CHANCE / len(rows)
    moved = np.flatnonzero(sure[cycles] & (rows != columns))
    return {int(used[rows[row]]): int(used[columns[row]]) for row in moved[np.argsort(-then[moved], kind="stable")]}
