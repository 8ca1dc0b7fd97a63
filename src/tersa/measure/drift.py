"""Whether new images differ from earlier ones, of which only a few means and variances were kept."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from tersa.models.picture import in_three_colours

LOOKS = "brightness", "contrast", "saturation", "redness", "blueness", "sharpness"
FALSE_ALARMS = 0.002  # of each comparison, however many figures it has
SMALLEST_SHIFT = 0.25  # standard deviations; enough images would show any shift, however harmless


def looks(picture: np.ndarray) -> np.ndarray:
    """The LOOKS of an (H, W, layers) uint8 picture. A change of exposure moves only the first."""
    colours = in_three_colours(picture[::3]).transpose(2, 0, 1).astype(np.float32, order="C") / 255
    grey = colours.mean(0)
    light, spread = grey.mean() + 1 / 255, grey.std() + 1 / 255
    tints = np.array([np.ptp(colours, axis=0).mean(), colours[0].mean(), colours[2].mean()]) / light
    return np.array([grey.mean(), grey.std() / light, *tints, abs(np.diff(grey, prepend=grey[:, :1])).mean() / spread])


@dataclass(frozen=True)
class Profile:
    """Of some figures that each image has."""

    images: int
    means: list[float]
    variances: list[float]

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        rows = rows.reshape(len(rows), -1)
        return cls(len(rows), rows.mean(0, np.float64).tolist(), rows.var(0, np.float64).tolist())

    @classmethod
    def of_shares(cls, images: int, shares: list[float]) -> Self:
        return cls(images, shares, [share * (1 - share) for share in shares])


def moved(before: Profile, after: Profile) -> list[int]:
    """The figures whose mean has moved, the furthest first."""
    shifts, count = abs(_shifts(before, after)), before.images + after.images
    by_chance = -scipy.special.ndtri(FALSE_ALARMS / 2 / len(shifts)) * (count / before.images / after.images) ** 0.5
    # A share of nearly nothing is far from normal, so it must move by a few images' worth too.
    least = max(SMALLEST_SHIFT, by_chance + min(before.images, after.images) ** -0.5)
    return [int(index) for index in np.argsort(-shifts) if shifts[index] > least]


def mix_moved(before: Profile, after: Profile) -> bool:
    """For the shares of classes, of which many may each move a little. It is Pearson's test, where counts allow."""
    shifts, count = _shifts(before, after), before.images + after.images
    weight = before.images * after.images / count
    used = np.count_nonzero(np.add(before.means, after.means))
    excess = (shifts**2).sum() - scipy.special.chdtri(used, FALSE_ALARMS) / weight
    return bool(excess > SMALLEST_SHIFT**2)


def _shifts(before: Profile, after: Profile) -> np.ndarray:
    """In standard deviations of all of the images together."""
    share, difference = after.images / (before.images + after.images), np.subtract(after.means, before.means)
    within = (1 - share) * np.array(before.variances) + share * np.array(after.variances)
    rounding = (1e-4 * np.array(before.means)) ** 2 + np.finfo(float).tiny
    return difference / np.sqrt(within + share * (1 - share) * difference**2 + rounding)
