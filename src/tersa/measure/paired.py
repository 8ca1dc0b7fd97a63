"""Bounds on the share of items that a change loses, net of those that it gains."""

import math

from tersa.lazy import scipy


def paired_bound(lost: float, gained: float, count: int, confidence: float) -> float:
    """Bounds (lost − gained) / count from above."""
    if lost >= count:
        return 1.0
    return tango_bound(lost, gained, count, confidence) if gained else clopper_pearson_bound(lost, count, confidence)


def clopper_pearson_bound(lost: float, count: int, confidence: float) -> float:
    """Bounds a share from above, exactly."""
    return float(scipy.special.betaincinv(lost + 1, count - lost, confidence)) if lost < count else 1.0


def tango_bound(lost: float, gained: float, count: int, confidence: float) -> float:
    """Bounds the difference of two paired shares, by Tango's score test (1998) with a continuity correction."""

    def excess(difference: float) -> float:
        # The likeliest share of gains under that difference is the larger root of a quadratic.
        linear = (2 * count - lost + gained) * difference - lost - gained
        square = linear**2 + 8 * count * gained * difference * (1 - difference)
        gains = (math.sqrt(max(square, 0)) - linear) / (4 * count)
        deviation = math.sqrt(max(count * (2 * gains + difference * (1 - difference)), 0))
        return count * difference - (lost - gained + 0.5) - scipy.special.ndtri(confidence) * deviation

    seen = (lost - gained) / count
    return float(scipy.optimize.brentq(excess, seen, 1))
