"""Splits the sample once. Whatever is fitted or chosen sees no image of the calibration set."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from tersa.data.near_copies import Seen
from tersa.jobs.speedup.images import Part
from tersa.jobs.speedup.sample import FEWEST_TO_SPLIT, SAMPLE_CROPS, Sample

MOST_HELD_BACK = 128
CALIBRATION_SHARE = 0.55  # at least, where a draft is trained
EXPECTED_CHANGES = 2.5  # that the budget must allow on the calibration set; with under 2.3, nothing is ever certified
FEWEST_TO_TRAIN = 75


@dataclass(frozen=True, eq=False)
class History:
    seen: Seen = field(default_factory=Seen)
    order: np.ndarray = field(default_factory=partial(np.zeros, 0, np.uint64))  # of the last run's groups
    seed: int = 0

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray]) -> Self:
        seen = Seen(arrays["digests"], arrays["groups"], arrays["thumbnails"])
        return cls(seen, arrays["order"], int(arrays["seed"].tobytes()))

    def arrays(self) -> dict[str, np.ndarray]:
        return vars(self.seen) | {"order": self.order, "seed": np.frombuffer(b"%d" % self.seed, np.uint8)}


@dataclass(frozen=True)
class Splits:
    held_back: Part  # guides the search, and orders the candidates
    training: Part  # for drafts to learn from
    calibration: Part  # certifies

    @property
    def by_name(self) -> dict[str, Part]:
        """The parts, as the report calls them."""
        return {"search": self.held_back, "training": self.training, "calibration": self.calibration}


def arranged(sample: Sample, history: History, seed: int) -> tuple[Sample, History]:
    """The last run's images keep their order, and so their parts. New ones join each part, as far as it grows."""
    own, before = sample.own, history.order if history.seed == seed and not sample.crops else history.order[:0]
    count, ranks = len(own) - sample.validation, {group: rank for rank, group in enumerate(before)}
    new = [index for index in range(count) if own.groups[index] not in ranks]
    old = sorted((ranks[own.groups[index]], index) for index in range(count) if own.groups[index] in ranks)
    ends = 0, _held_back(len(before)), len(before) - math.ceil(CALIBRATION_SHARE * len(before)), len(before)
    held_back, training, calibration = (
        [index for rank, index in old if start <= rank < stop] for start, stop in pairwise(accumulate(ends, max))
    )
    wanted = max(_held_back(len(own)) - len(held_back), 0)
    order = [*held_back, *new[:wanted], *training, *new[wanted:], *calibration, *range(count, len(own))]
    images = sample.images[[*range(sample.crops), *(sample.crops + index for index in order)]]
    return replace(sample, images=images), History(sample.seen, images.groups[sample.crops :], seed)


def split(sample: Sample, allowed_changes: float = 0) -> Splits:
    """Splits the sample. Given the share of answers that may change, it sets training images aside, if it can."""
    images = sample.images
    start = SAMPLE_CROPS if sample.crops else min(_held_back(len(images)), len(images) - sample.validation)
    stop = start
    if allowed_changes and not sample.crops:
        calibrating = math.ceil(max(CALIBRATION_SHARE * len(images), EXPECTED_CHANGES / allowed_changes))
        spared = len(images) - (sample.validation or calibrating) - start
        stop += spared if spared >= FEWEST_TO_TRAIN else 0
    return Splits(images[:start], images[start:stop], images[-sample.validation or stop :])


def images_to_calibrate(count: int) -> int:
    """How many must be given, for so many to calibrate."""
    total = count
    while total >= FEWEST_TO_SPLIT and total - _held_back(total) < count:
        total += 1
    return total


def images_to_train(allowed_changes: float) -> int:
    """Returns about how many images must be given, for a draft to be trained."""
    spared = MOST_HELD_BACK + FEWEST_TO_TRAIN
    return math.ceil(max(spared / (1 - CALIBRATION_SHARE), spared + EXPECTED_CHANGES / allowed_changes))


def _held_back(count: int) -> int:
    return min(max(count // 5, SAMPLE_CROPS // 2), MOST_HELD_BACK)
