"""A confidence threshold by conformal risk control (arXiv 2208.02814)."""

import numpy as np

WORST_LOSS = 100.0  # points, on one image
STANDARD_ERRORS = 1.65  # nominally 19 sets in 20; about 9 in 10 where losses are rare and large


def risk_bounds(
    doubts: np.ndarray, drafted: np.ndarray, fallen_back: np.ndarray, worst: float = WORST_LOSS
) -> np.ndarray:
    """For k from 0 to n: a bound on the mean loss on new images, if the draft answers the k that it doubts least.

    `drafted` and `fallen_back` are each image's loss on either path. Conformal risk control adds one image of the
    worst loss, which bounds the mean over all calibration sets. A user has only one set, so its own noise counts too.
    """
    order, count = np.argsort(doubts, kind="stable"), len(doubts)
    # The method needs a loss that never falls as k grows, so the draft gets no credit for the fallback's mistakes.
    before, after = fallen_back[order], np.maximum(drafted, fallen_back)[order]
    total, squares = (np.cumsum([(before**power).sum(), *(after**power - before**power)]) for power in (1, 2))
    error = np.sqrt(np.maximum(squares - total**2 / count, 0)) / count
    return np.maximum.accumulate(np.maximum((total + worst) / (count + 1), total / count + STANDARD_ERRORS * error))


def conformal_threshold(
    doubts: np.ndarray, drafted: np.ndarray, fallen_back: np.ndarray, budget: float, worst: float = WORST_LOSS
) -> float | None:
    """The most doubt with which the draft may answer, or None if it may answer nothing. Infinite doubt never passes."""
    answered = int((risk_bounds(doubts, drafted, fallen_back, worst) <= budget).sum()) - 1
    first_refused = np.append(np.sort(doubts), np.inf)[max(answered, 0)]
    allowed = doubts[doubts < first_refused]  # so that equal doubts stand or fall together
    return float(allowed.max()) if len(allowed) else None
