"""Losses in, a verdict out: with 90% confidence, is the mean loss on new images within its limit?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tersa.lazy import scipy
from tersa.measure.paired import paired_bound, tango_bound

CONFIDENCE = 0.9
MOST_PROJECTED = 100_000  # images; if more would be needed, more images are not the cure


@dataclass(frozen=True, eq=False)
class Condition:
    """A limit on the mean of one loss per image."""

    figure: str  # its name in reports
    losses: np.ndarray
    limit: float
    worst: float  # the loss of an image that is wholly wrong: the ceiling of the losses that the bound speaks for
    counted: bool = False  # whether each loss is `worst`, zero, or minus `worst` for an image that became right
    complement: bool = False  # whether users know it as one minus the loss, as they do a cosine
    subject: str = ""  # the class or the distance that it is about
    secondary: bool = False  # whether it only backs up the figure that the user set a limit on

    @cached_property
    def bound(self) -> float:
        """Above the true mean, in 90% of samples."""
        if not np.isfinite(self.losses).all():
            return math.inf
        if not self.counted:
            return student_bound(np.append(self.losses, max(self.worst, self.losses.max())))
        lost = int((self.losses > 0).sum())
        gained = int((self.losses < 0).sum())
        count = len(self.losses)
        return self.worst * paired_bound(lost, gained, count, CONFIDENCE)

    def lower_bound(self, confidence: float = CONFIDENCE) -> float:
        """Below the true mean, in that share of samples."""
        if not self.counted:
            return -student_bound(np.append(-self.losses, 0), confidence)
        lost = int((self.losses > 0).sum())
        gained = int((self.losses < 0).sum())
        count = len(self.losses)
        return -self.worst * tango_bound(gained, lost, count, confidence) if gained < count else -self.worst

    @property
    def holds(self) -> bool:
        return self.bound <= self.limit

    @property
    def excess(self) -> float:
        """The bound, as a multiple of the limit."""
        return self.bound / max(self.limit, np.finfo(float).eps)

    def described(self) -> dict[str, Any]:
        """Describes it for reports, as users know the figure."""
        figures = {"bound": self.bound, "limit": self.limit, "mean": float(self.losses.mean())}
        about = {"figure": self.figure, "subject": self.subject, "secondary": self.secondary, "holds": self.holds}
        return about | {name: self.shown(loss) for name, loss in figures.items()}

    def shown(self, loss: float) -> float:
        return 1 - loss if self.complement else loss

    def images_needed(self, in_one_go: bool = False) -> int | None:
        """About how many would bring the bound within the limit, if they lose as these do.

        Then half of the samples would fail by chance. To decide `in_one_go`, the margin must fit twice.
        """
        count, mean = len(self.losses), self.losses.mean()
        limit = (mean + self.limit) / 2 if in_one_go else self.limit
        while replace(self, losses=np.tile(self.losses, count // len(self.losses) + 1)[:count]).bound > limit:
            if (count := math.ceil(1.05 * count)) > MOST_PROJECTED:
                return None
        return count


@dataclass(frozen=True)
class Certificate:
    conditions: Sequence[Condition]  # all of which must hold

    @property
    def tightest(self) -> Condition:
        """The one that a report leads with. A secondary one comes first only if it alone fails."""
        return max(self.conditions, key=lambda one: (not one.holds, not one.secondary, one.excess))

    @property
    def finite(self) -> bool:
        return math.isfinite(self.tightest.excess)

    @property
    def certified(self) -> bool:
        """A model that breaks any one condition passes that one in 10% of samples at most, so none needs more."""
        return all(one.holds for one in self.conditions)

    def breach(self) -> tuple[Condition, float] | None:
        """A condition that is surely broken, with its lower bound. Each is a chance to err, so they share the 10%."""
        confidence = 1 - (1 - CONFIDENCE) / len(self.conditions)
        bounds = ((one, one.lower_bound(confidence)) for one in self.conditions)
        return next(((one, bound) for one, bound in bounds if bound > one.limit), None)

    def described(self) -> dict[str, Any]:
        """Describes the tightest condition, and all of them, for reports."""
        conditions = [one.described() for one in self.conditions]
        return self.tightest.described() | {"confidence": CONFIDENCE, "conditions": conditions}

    def images_needed(self, images: int, in_one_go: bool = False) -> int | None:
        """About how many would do, in place of these `images`. A class's condition is on a part of them."""
        growth = 1.0
        for one in self.conditions:
            if (needed := one.images_needed(in_one_go)) is None:
                return None
            growth = max(growth, needed / len(one.losses))
        return math.ceil(growth * images)


def student_bound(losses: np.ndarray, confidence: float = CONFIDENCE) -> float:
    """Bounds a mean, approximately. A sample may miss rare, large losses, so the caller adds a wholly wrong image."""
    error = losses.std(ddof=1) / math.sqrt(len(losses))
    return float(losses.mean() + scipy.special.stdtrit(len(losses) - 1, confidence) * error)


def ratio_losses(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Losses whose mean is sum(above) / sum(below), and whose spread allows for chance in both: the delta method."""
    ratio = above.sum() / below.sum()
    return ratio + (above - ratio * below) / below.mean()
