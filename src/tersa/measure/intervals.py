"""95% intervals."""

from dataclasses import dataclass

import numpy as np

from tersa.lazy import scipy
from tersa.measure.paired import clopper_pearson_bound, paired_bound

CONFIDENCE, RESAMPLES = 0.95, 2000
BOOTSTRAP = {"n_resamples": RESAMPLES, "batch": 200, "confidence_level": CONFIDENCE, "method": "percentile", "rng": 0}


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def __format__(self, form: str) -> str:
        return f"{self.value:{form}} ({self.low:{form}} to {self.high:{form}})"

    def times(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.low * factor, self.high * factor)

    def exp(self) -> "Estimate":
        return Estimate(*np.exp([self.value, self.low, self.high]).tolist())

    def covering(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value, min(self.low, other.low), max(self.high, other.high))

    def within(self, lowest: float, highest: float) -> "Estimate":
        return Estimate(self.value, max(self.low, lowest), min(self.high, highest))


def with_interval(name: str, estimate: Estimate) -> dict[str, float | list[float]]:
    """A figure as `evaluate` reports it."""
    return {name: estimate.value, f"{name}_interval": [estimate.low, estimate.high]}


def mean_estimate(values: np.ndarray) -> Estimate:
    """Estimates a mean by percentile bootstrap, as per-image losses are mostly zero with a long tail."""
    mean = float(values.mean())
    if np.ptp(values) == 0:
        return Estimate(mean, mean, mean)
    low, high = scipy.stats.bootstrap((values,), np.mean, **BOOTSTRAP).confidence_interval
    return Estimate(mean, float(low), float(high))


def ratio_estimate(above: np.ndarray, below: np.ndarray) -> Estimate:
    """The sum of one over the sum of the other, by a bootstrap of the items that they belong to."""

    def ratio(top: np.ndarray, bottom: np.ndarray, axis: int = -1) -> np.ndarray:
        return top.sum(axis) / np.maximum(bottom.sum(axis), 1)

    value = float(ratio(above, below))
    if np.ptp(above - value * below) == 0:
        return Estimate(value, value, value)
    low, high = scipy.stats.bootstrap((above, below), ratio, paired=True, **BOOTSTRAP).confidence_interval
    return Estimate(value, float(low), float(high))


def share_estimate(hits: np.ndarray) -> Estimate:
    """Wilson's interval for the share of true values."""
    low, high = scipy.stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(CONFIDENCE, method="wilson")
    return Estimate(float(hits.mean()), float(low), float(high))


def count_estimate(hits: float, count: int) -> Estimate:
    """Clopper and Pearson's interval for a share. The hits may be a mean over seeds."""
    most_hits, most_misses = (clopper_pearson_bound(part, count, (1 + CONFIDENCE) / 2) for part in (hits, count - hits))
    return Estimate(hits / count, 1 - most_misses, most_hits)


def difference_estimate(first: np.ndarray, second: np.ndarray) -> Estimate:
    """The first share minus the second, on the same items."""
    return gaps_estimate(first.astype(float) - second)


def gaps_estimate(gaps: np.ndarray) -> Estimate:
    """The mean of gaps from −1 to 1, by the certificate's paired bound, which holds however few are not zero.

    Gaps that are fractions count as the whole ones with the same mean and spread.
    """
    net = gaps.sum()
    differing = max((gaps**2).sum(), abs(net))
    gained, lost, confidence = (differing + net) / 2, (differing - net) / 2, (1 + CONFIDENCE) / 2
    low, high = -paired_bound(lost, gained, len(gaps), confidence), paired_bound(gained, lost, len(gaps), confidence)
    return Estimate(float(gaps.mean()), low, high)


def median_estimate(values: np.ndarray) -> Estimate:
    """Under six values, the interval is their range."""
    return quantile_estimate(values, 0.5)


def quantile_estimate(values: np.ndarray, share: float) -> Estimate:
    """Estimates a quantile by order statistics. The interval reaches no further than the values do."""
    ordered = np.sort(values)
    below, above = scipy.stats.binom.ppf((1 - CONFIDENCE) / 2, len(values), [share, 1 - share]).astype(int)
    low, high = ordered[max(below - 1, 0)], ordered[-max(above, 1)]
    return Estimate(float(np.quantile(values, share)), float(low), float(high))


def seeds_estimate(scores: np.ndarray, bounded: bool = True) -> Estimate:
    """The mean of (seeds, images) scores, where both the seeds and the images are samples.

    A two-way analysis of variance, with Satterthwaite's degrees of freedom. Seeds alone would call any gap real that
    they happen to agree on, though it be one image.
    """
    mean, (seeds, images) = float(scores.mean()), scores.shape
    by_seed, by_image = scores.mean(1, keepdims=True) - mean, scores.mean(0, keepdims=True) - mean
    sums = [images * (by_seed**2).sum(), seeds * (by_image**2).sum(), ((scores - mean - by_seed - by_image) ** 2).sum()]
    freedoms = np.maximum([seeds - 1, images - 1, (seeds - 1) * (images - 1)], 1)
    between_seeds, between_images, rest = squares = np.array(sums) / freedoms
    total = max(between_seeds, rest) + max(between_images, rest) - rest
    if total < 1e-12:  # no variation was seen, which the rule of three bounds for scores from 0 to 1
        return Estimate(mean, mean - bounded * 3 / images, mean + bounded * 3 / images)
    freedom = total**2 / (squares**2 / freedoms).sum()
    margin = float(scipy.stats.t.isf((1 - CONFIDENCE) / 2, freedom) * np.sqrt(total / scores.size))
    return Estimate(mean, mean - margin, mean + margin)


def geometric_estimate(values: np.ndarray) -> Estimate:
    """The geometric mean of one positive figure per seed, with Student's interval. One seed gives no width."""
    logs, freedom = np.log(values), max(len(values) - 1, 1)
    margin = scipy.stats.t.isf((1 - CONFIDENCE) / 2, freedom) * logs.std() / np.sqrt(freedom)
    return Estimate(logs.mean(), logs.mean() - margin, logs.mean() + margin).exp()
