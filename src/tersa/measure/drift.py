"""Whether new images differ from earlier ones, of which only a few means and variances were kept."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tersa.lazy import scipy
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

    @property
    def counts(self) -> np.ndarray:
        """The numbers of images, where the means are shares."""
        return np.rint(self.images * np.array(self.means)).astype(np.int64)


def moved_means(before: Profile, after: Profile) -> list[int]:
    """The figures whose mean has moved, the furthest first."""
    shifts, weight = _shifts(before, after), before.images * after.images / (before.images + after.images)
    return _furthest(shifts, 2 * scipy.special.ndtr(-abs(shifts) * weight**0.5))


def moved_shares(before: Profile, after: Profile) -> list[int]:
    """The same for shares, by Fisher's exact test, as some are of very few images."""
    counts, total = after.counts, before.images + after.images
    by_chance = scipy.stats.hypergeom(total, before.counts + counts, after.images)
    return _furthest(_shifts(before, after), 2 * np.minimum(by_chance.cdf(counts), by_chance.sf(counts - 1)))


def moved_classes(before: Profile, after: Profile) -> list[int]:
    """Many classes may each move a little. So Pearson's statistic is held against that of random splits too."""

    def statistic(counts: np.ndarray) -> np.ndarray:
        differences = counts / after.images - (both[used] - counts) / before.images
        return (differences**2 / both[used] * both.sum()).sum(-1)

    both = before.counts + after.counts
    used = both > 0
    splits = np.random.default_rng(0).multivariate_hypergeometric(both[used], after.images, round(2 / FALSE_ALARMS))
    found, by_chance = statistic(after.counts[used]), statistic(splits)
    if found > max(by_chance.max(), by_chance.mean() + SMALLEST_SHIFT**2):
        return np.argsort(-abs(np.subtract(after.means, before.means))).tolist()
    return moved_shares(before, after)


def _furthest(shifts: np.ndarray, p_values: np.ndarray) -> list[int]:
    moved = (abs(shifts) > SMALLEST_SHIFT) & (p_values < FALSE_ALARMS / len(shifts))
    return [int(index) for index in np.argsort(-abs(shifts)) if moved[index]]


def _shifts(before: Profile, after: Profile) -> np.ndarray:
    """In standard deviations of all of the images together."""
    share, difference = after.images / (before.images + after.images), np.subtract(after.means, before.means)
    within = (1 - share) * np.array(before.variances) + share * np.array(after.variances)
    rounding = (1e-4 * np.array(before.means)) ** 2 + np.finfo(float).tiny
    return difference / np.sqrt(within + share * (1 - share) * difference**2 + rounding)
