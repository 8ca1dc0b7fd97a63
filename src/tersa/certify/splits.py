"""Splits the sample once. An image that any earlier step has read never certifies."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise
from typing import NamedTuple, Self

import numpy as np

from tersa.certify.budget import Budget, labelled, presumed
from tersa.certify.classes import Coverage
from tersa.certify.copies import by_answers, by_pixels, most_groups, one_of_each_group, unstated_reading
from tersa.certify.history import History
from tersa.certify.images import ImageSet, LabelledImages, Reference
from tersa.certify.labels import GivenLabels, borne_out, with_labels
from tersa.certify.sample import FEWEST_TO_SPLIT, Sample
from tersa.certify.task import Task
from tersa.data.samples import sample_crops
from tersa.errors import TersaError

SAMPLE_CROPS = 64
FEWEST_HELD_BACK, MOST_HELD_BACK = 32, 128
CALIBRATION_SHARE = 0.55  # at least, where a draft is trained
EXPECTED_CHANGES = 2.5  # that the budget must allow on the calibration set; with under 2.3, nothing is ever certified
FEWEST_TO_TRAIN = 75
LARGE_GROUP = 0.01  # of the images


@dataclass(frozen=True)
class CalibrationSet:
    """The images that certify. It shows no picture, output or label: only `Evidence` opens it."""

    _images: LabelledImages  # one of each group, and then their near-copies
    task: Task
    own: bool  # whether they are the user's, and not sample photos
    beside_training: bool  # whether a training split supplies all that the earlier steps read
    drawn: int  # how many different images the user gave outside such a split

    def __len__(self) -> int:
        """How many independent images it has."""
        return len(np.unique(self._images.groups))

    @property
    def labelled(self) -> int:
        """How many of those have a label."""
        return int(labelled(self._images.labels[one_of_each_group(self._images)]).sum())

    @property
    def identities(self) -> np.ndarray:
        """The digests of its images and of their groups, which no draft may have learnt."""
        return np.union1d(self._images.groups, self._images.digests)

    def checked(self, reference: Reference, given: GivenLabels | None, budget: Budget, notes: list[str]) -> Self:
        """Runs the original on it, and holds the labels against that."""
        images = self._images.answered_by(reference)
        return replace(self, _images=with_labels(images, given, self.task, budget, notes))

    def giving_up(self, count: int) -> tuple[LabelledImages, Self]:
        """Its first images, and a calibration set without them or their near-copies."""
        given = self._images[:count]
        return given, replace(self, _images=self._images[~np.isin(self._images.groups, given.groups)])


@dataclass(frozen=True)
class Splits:
    held_back: ImageSet  # guides the search, and orders the candidates
    training: ImageSet  # for drafts to learn from
    calibration: CalibrationSet
    spare: ImageSet  # the rest of a training split
    labels: dict[np.uint64, np.ndarray]  # of those that do not certify, by their digests
    labelled: int  # how many images of the calibration set have one, but for those of a review

    @property
    def sample_photos(self) -> bool:
        """Whether those are what is held back, as the user's images are too few to spare any."""
        return not self.calibration.beside_training and self.calibration.drawn < FEWEST_TO_SPLIT

    def coverage(self, budget: Budget, without: int = 0) -> Coverage:
        """The classes of the images that may be read, for a calibration set `without` so many training images."""
        calibration = self.calibration
        parts = [part for part in (self.held_back, self.training) if part.original.size]
        outputs = np.concatenate([part.original for part in parts])
        labels = np.concatenate([self.labels_of(part, budget) for part in parts])
        calibrating = len(calibration) - (0 if calibration.beside_training else without)
        return calibration.task.coverage(budget, outputs, labels, calibrating)

    def overlooks_a_class(self, budget: Budget) -> bool:
        """Whether the images that may be read already show that only a mild model can be certified."""
        return not self.sample_photos and self.coverage(budget).overlooked

    def training_size(self, allowed_changes: float) -> int:
        """How many images a draft could learn from, given the share of answers that may change."""
        calibration = self.calibration
        if calibration.beside_training:
            return _if_enough_to_train(len(self.spare))
        return _spared(len(calibration), calibration.drawn, allowed_changes)

    def with_training(self, count: int) -> Self:
        """Sets so many images aside for good, whether or not a draft then learns from them."""
        if self.calibration.beside_training:
            return replace(self, training=self.spare)
        training, calibration = self.calibration.giving_up(count)
        labels, known = self.labels | _by_digest(training), calibration.labelled
        return replace(self, training=training.detached(), calibration=calibration, labels=labels, labelled=known)

    def labels_of(self, images: ImageSet, budget: Budget) -> np.ndarray:
        """For held-back or training images, those that the original bears out.

        Where most changes will count as lost, a model must follow the original even where that is wrong.
        """
        task, labels = self.calibration.task, self.calibration.task.unlabelled(len(images))
        if 2 * self.labelled <= len(self.calibration):
            return labels
        for row, digest in enumerate(images.digests):
            labels[row] = self.labels.get(digest, labels[row])
        return borne_out(images, labels, task, budget)


def with_table(sample: Sample, table: GivenLabels | None) -> Sample:
    """A table counts as the folder's own labels, unless it may be a review, which must not change the candidates."""
    if table is None or sample.task.decides:
        return sample
    labels = presumed(sample.images.labels, table.of(sample.images, sample.task))
    return replace(sample, images=replace(sample.images, labels=labels))


def split(
    sample: Sample, reference: Reference, history: History, seed: int, near_copies: str | None = None
) -> tuple[Splits, History]:
    """Holds some images back for the search. Near-copies stay on one side. No part has the original's outputs yet."""

    def ask(independent: int) -> None:
        if not near_copies and (question := unstated_reading(sample.images[sample.certifying], independent)):
            raise question

    sample, seen = by_pixels(sample, history.seen, near_copies)
    ask(most_groups(sample.images[sample.certifying], sample.task))
    sample = by_answers(sample, seen, reference)
    training, others = sample.images[~sample.certifying], sample.images[sample.certifying]
    firsts = others[one_of_each_group(others, used=training.groups)]
    if others and not firsts and (near_copies or np.isin(others.digests, training.digests).all()):
        raise TersaError("Every image outside the training split is a copy of one in it. Add new ones to certify on.")
    ask(len(firsts))
    training = training[one_of_each_group(training)]
    if copies := len(sample.images) - len(training) - len(firsts):
        sample.notes.append(f"Images that are copies or near-copies of others, and count as one with them: {copies}.")

    before, drawn = history.order if history.seed == seed else history.order[:0], len(firsts)
    held = _held_back(len(training) + drawn)
    if beside_training := len(training) >= FEWEST_HELD_BACK:
        training = _arranged(training, before, held)
        order, held_back, spare = np.concatenate([training.groups, firsts.groups]), training[:held], training[held:]
    elif drawn >= FEWEST_TO_SPLIT:
        firsts = _arranged(_large_groups_last(firsts, others), before, held)
        order, held_back, spare, firsts = firsts.groups, firsts[:held], firsts[:0], firsts[held:]
    else:
        photos = _sample_photos(sample.task, SAMPLE_CROPS if others else 2 * SAMPLE_CROPS)
        order, held_back, spare = firsts.groups, photos[:SAMPLE_CROPS], photos[:0]
    images = _with_near_copies(firsts, others) if others else photos[SAMPLE_CROPS:]
    calibration = CalibrationSet(images, sample.task, bool(others), beside_training, drawn)
    labels = _by_digest(held_back) | _by_digest(spare)
    parts = held_back.detached(), spare[:0].detached(), calibration, spare.detached()
    splits = Splits(*parts, labels, calibration.labelled)
    return splits, History(seen, order, seed)


def _by_digest(images: LabelledImages) -> dict[np.uint64, np.ndarray]:
    return dict(zip(images.digests, images.labels.copy(), strict=True))


def _arranged(images: LabelledImages, before: np.ndarray, held: int) -> LabelledImages:
    """The last run's images keep their order, and so their parts. New ones join each part, as far as it grows."""
    ranks = {group: rank for rank, group in enumerate(before)}
    new = [row for row, group in enumerate(images.groups) if group not in ranks]
    old = sorted((ranks[group], row) for row, group in enumerate(images.groups) if group in ranks)
    ends = 0, _held_back(len(before)), len(before) - math.ceil(CALIBRATION_SHARE * len(before)), len(before)
    held_back, training, calibration = (
        [row for rank, row in old if start <= rank < stop] for start, stop in pairwise(accumulate(ends, max))
    )
    wanted = max(held - len(held_back), 0)
    return images[[*held_back, *new[:wanted], *training, *new[wanted:], *calibration]]


def _large_groups_last(firsts: LabelledImages, images: LabelledImages) -> LabelledImages:
    """They calibrate. If a fixed camera's images all went to training, the certificate would miss their losses."""
    groups, sizes = np.unique(images.groups, return_counts=True)
    large = groups[sizes > max(LARGE_GROUP * len(images), np.median(sizes))]
    return firsts[np.argsort(np.isin(firsts.groups, large), kind="stable")]


def _with_near_copies(firsts: LabelledImages, images: LabelledImages) -> LabelledImages:
    row_of = {number: row for row, number in enumerate(images.numbers)}
    copies = np.isin(images.groups, firsts.groups) & ~np.isin(images.numbers, firsts.numbers)
    return images[[*(row_of[number] for number in firsts.numbers), *np.flatnonzero(copies)]]


def _sample_photos(task: Task, count: int) -> LabelledImages:
    crops, preprocess = dict(islice(sample_crops(2 * SAMPLE_CROPS).items(), count)), task.spec.preprocess
    pictures = [preprocess.from_rgb(crop) for crop in crops.values()]
    unknown = {"labels": task.unlabelled(count), "splits": np.full(count, None)}
    return LabelledImages.of(pictures, preprocess, list(crops), scored=task.scored, **unknown)


class PartSizes(NamedTuple):
    held_back: int
    training: int
    calibration: int


def part_sizes(training: int, others: int, allowed_changes: float) -> PartSizes:
    """What so many different images, of a training split and outside it, would give. With no changes, none train."""
    held = _held_back(training + others)
    if training >= FEWEST_HELD_BACK:
        return PartSizes(held, _if_enough_to_train(training - held) if allowed_changes else 0, others)
    if others < FEWEST_TO_SPLIT:
        return PartSizes(SAMPLE_CROPS, 0, others)
    spared = _spared(others - held, others, allowed_changes) if allowed_changes else 0
    return PartSizes(held, spared, others - held - spared)


def _spared(calibration: int, drawn: int, allowed_changes: float) -> int:
    """How many images a calibration set of this size can give up for training."""
    return _if_enough_to_train(
        calibration - math.ceil(max(CALIBRATION_SHARE * drawn, EXPECTED_CHANGES / allowed_changes))
    )


def _if_enough_to_train(count: int) -> int:
    return count if count >= FEWEST_TO_TRAIN else 0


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
    return min(max(count // 5, FEWEST_HELD_BACK), MOST_HELD_BACK)
