"""How much a faster model may differ from the original."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tersa.data.dataset import UNLABELLED
from tersa.measure import fidelity
from tersa.measure.intervals import Estimate, difference_estimate, mean_estimate, share_estimate

Quality = dict[str, Estimate]

# For small errors in the logits, the expected drop tends to 50 points per nat of KL. Among many classes, and at the
# errors that a budget near one point allows, it is 25 to 30.
POINTS_PER_NAT = 30
UNCALIBRATED_MARGIN = 1.35  # most classifiers are less sure than they are right, so their own estimate runs low
STEADY_TEMPERATURE = 3.0  # flattens the logits, so that a few doubtful images do not decide a mean over 64
EXACT = 1e-4  # room for rounding, where a budget is zero


class Budget(Protocol):
    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        """A figure steady enough to compare two candidates on a few images."""

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        """The share of the budget that the search counts as used. Only a candidate at 1 or below goes to the check."""

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        """The figures to report."""

    def holds(self, quality: Quality) -> bool: ...

    def broken(self, quality: Quality) -> bool:
        """Whether the figures are surely beyond the budget, and not only by chance."""

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        """The images whose answer changed, worst first."""


@dataclass(frozen=True)
class TopOneBudget:
    max_drop: float  # points
    temperature: float = 1.0

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(fidelity.kl_divergence(original / STEADY_TEMPERATURE, new / STEADY_TEMPERATURE).mean())

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        # Two estimates of one drop. The direct one rests on the few answers that changed, so the other counts double.
        original, new = original / self.temperature, new / self.temperature
        direct = fidelity.expected_drop(original, new).mean()
        from_kl = POINTS_PER_NAT * fidelity.kl_divergence(original, new).mean()
        margin = UNCALIBRATED_MARGIN if self.temperature == 1 else 1
        return float(margin * (direct + 2 * from_kl) / 3) / max(self.max_drop, EXACT)

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        quality = {
            "kl": mean_estimate(fidelity.kl_divergence(original, new)),
            "same_answer": share_estimate(original.argmax(-1) == new.argmax(-1)),
            "expected_drop": mean_estimate(fidelity.expected_drop(original, new)),
        }
        if self.temperature != 1:
            quality["calibrated_drop"] = mean_estimate(fidelity.expected_drop(original / self.temperature, new))
        if (known := labels != UNLABELLED).any():
            before, after = ((logits.argmax(-1) == labels)[known] for logits in (original, new))
            quality["original_top1"], quality["top1"] = share_estimate(before), share_estimate(after)
            quality["measured_drop"] = difference_estimate(before, after).times(100)
        return quality

    def holds(self, quality: Quality) -> bool:
        drops = [quality[name].value for name in ("expected_drop", "calibrated_drop") if name in quality]
        if "measured_drop" in quality:  # too noisy to steer by, but it can prove the budget broken
            drops.append(quality["measured_drop"].low)
        return all(drop <= self.max_drop + EXACT for drop in drops)

    def broken(self, quality: Quality) -> bool:
        return any(figure.low > self.max_drop + EXACT for name, figure in quality.items() if name.endswith("_drop"))

    def losses(self, original: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Each image's drop, in points: the expected or the calibrated one, whichever is more."""
        return np.maximum(*(fidelity.expected_drop(original / divisor, new) for divisor in (1, self.temperature)))

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        differs = original.argmax(-1) != new.argmax(-1)
        return [int(index) for index in np.argsort(-fidelity.expected_drop(original, new)) if differs[index]]


@dataclass(frozen=True)
class EmbeddingBudget:
    min_cosine: float
    min_neighbours: float

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(1 - fidelity.cosine(original, new).mean())

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        # The margin is the far end of the interval.
        cosine = mean_estimate(fidelity.cosine(original, new)).low
        neighbours = mean_estimate(fidelity.neighbour_agreement(original, new).astype(float)).low
        return max(
            (1 - cosine) / max(1 - self.min_cosine, EXACT), (1 - neighbours) / max(1 - self.min_neighbours, EXACT)
        )

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        return {
            "cosine": mean_estimate(fidelity.cosine(original, new)),
            "neighbours": share_estimate(fidelity.neighbour_agreement(original, new)),
        }

    def holds(self, quality: Quality) -> bool:
        return quality["cosine"].value >= self.min_cosine - EXACT and quality["neighbours"].value >= self.min_neighbours

    def broken(self, quality: Quality) -> bool:
        return quality["cosine"].high < self.min_cosine - EXACT or quality["neighbours"].high < self.min_neighbours

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        agrees = fidelity.neighbour_agreement(original, new)
        return [int(index) for index in np.argsort(fidelity.cosine(original, new)) if not agrees[index]]
