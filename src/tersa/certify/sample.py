"""Reads the user's images once, in a random order."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from tersa.certify.images import LabelledImages, LabelReader
from tersa.certify.task import Task
from tersa.data.boxes.canvas import of_other_sizes
from tersa.data.boxes.listing import CHOOSING, BoxListing
from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.fast_decoding import FastDecoding, ReducedDecoding
from tersa.data.images import Pictures, find_images, given_pictures
from tersa.data.listing import Listing
from tersa.data.near_copies import short_digest
from tersa.data.splits import split_named
from tersa.data.spool import Spool
from tersa.data.stream import Stream, reading_notes
from tersa.errors import TersaError
from tersa.models.picture import Picture

FEWEST_TO_SPLIT = 80  # with fewer, sample photos guide the search
FEWEST_VALIDATION = 200  # with so many, the validation split alone calibrates, and a test split stays unused
ON_A_CPU = ReducedDecoding()


@dataclass(frozen=True)
class Sample:
    task: Task
    images: LabelledImages
    listed: Dataset  # all that the user gave
    beside_training: bool  # whether there is a training split that must not certify
    caveats: list[str]  # on what the certificate rests on; they name no file
    notes: list[str]  # which may name the user's files
    skipped: list[str]
    repeated: int  # images that were left out, as an earlier run had used them

    @property
    def certifying(self) -> np.ndarray:
        """Whether each image may certify."""
        return (self.images.splits != "train") | (not self.beside_training)


def listing_of(images: Pictures) -> list[Picture] | Listing:
    """Lists a folder, so that a mistake in it is found before any download."""
    return Listing(Path(images)) if isinstance(images, str | os.PathLike) else [*given_pictures(images)]


def examples_of(listed: list[Picture] | Listing | None) -> Sequence[Picture]:
    """The pictures, before the task is known. A COCO or YOLO file stands for those of its folder."""
    if not isinstance(listed, Listing):
        return listed or []
    is_file_of_boxes = listed.path.suffix.lower() in CHOOSING and listed.path.is_file()
    return BoxListing(listed.path).image_index.images if is_file_of_boxes else listed.pictures


@dataclass(frozen=True)
class Offer:
    """The images that the user gave to make and certify a model, before any is read."""

    task: Task
    listed: Dataset
    labels: LabelReader
    training: Dataset
    others: Dataset
    caveats: list[str]

    @classmethod
    def of(cls, images: Pictures | Listing | None, task: Task) -> Self:
        listed, labels = _listed(images, task)
        training, others = _without_training(listed)
        if len(validation := others.split("validation")) >= FEWEST_VALIDATION:
            others = validation
        elif not task.decides:
            others = _labelled_splits(others)
        return cls(task, listed, labels, training, others, _caveats(images, listed, others))

    @property
    def pools(self) -> list[Dataset]:
        return [pool for pool in (self.training, self.others) if pool]

    @property
    def counts(self) -> tuple[int, int]:
        """How many will be drawn from a training split, and from the others."""
        most = self.task.most_images // max(len(self.pools), 1)
        return min(len(self.training), most), min(len(self.others), most)

    @property
    def is_labelled(self) -> bool:
        return 2 * len(self.others.labelled()) > len(self.others)

    def drawn(self, seed: int, decoding: FastDecoding = ON_A_CPU) -> Sample:
        """A training split comes first."""
        return _drawn(self.pools, self.listed, self.labels, self.task, seed, set(), self.caveats, decoding)


def draw_new(images: Pictures | Listing, task: Task, used: np.ndarray, decoding: FastDecoding = ON_A_CPU) -> Sample:
    """Draws images that can check a finished model: none whose digest is `used`, and none of a training split."""
    listed, labels = _listed(images, task)
    others = _without_training(listed)[1]
    sample = _drawn([others], listed, labels, task, 0, set(used.tolist()), _caveats(images, listed, others), decoding)
    # The model may have been made from a picture's other decoding.
    drawn = sample.images
    digests, large = drawn.digests.copy(), np.flatnonzero(drawn.has_fast)
    digests[large] = [short_digest(drawn.source[number]) for number in drawn.fast[large]]
    new = drawn[~np.isin(digests, used)]
    return replace(sample, images=new, repeated=sample.repeated + len(drawn) - len(new))


def _without_training(listed: Dataset) -> tuple[Dataset, Dataset]:
    """The training split and the rest. If there is no other split, and no more than stray images, all are the rest."""
    others = listed.subset(index for index, split in enumerate(listed.splits) if split != "train")
    if any(others.splits) or len(others) >= FEWEST_TO_SPLIT:
        return listed.split("train"), others
    return listed.subset([]), listed


def _labelled_splits(listed: Dataset) -> Dataset:
    """Nearly every map or value changes. So a split with no labels would undo what those of another can show."""
    splits = set(listed.labelled().splits)
    return listed.subset(index for index, split in enumerate(listed.splits) if split in splits or not splits)


def _caveats(images: object, listed: Dataset, certifying: Dataset) -> list[str]:
    if "train" in certifying.splits or (isinstance(images, Listing) and split_named(images.path.name) == "train"):
        return ["Training images were used. If the model was trained on them, it may lose more on new ones."]
    if len(certifying) == len(listed):
        return []
    only_validation = set(certifying.splits) == {"validation"}
    which = "from the validation split only" if only_validation else "from outside the training split"
    return [f"The certificate is {which}: a model is surer of what it was trained on."]


def _drawn(
    pools: list[Dataset],
    listed: Dataset,
    labels: LabelReader,
    task: Task,
    seed: int,
    used: set[int],
    caveats: list[str],
    decoding: FastDecoding,
) -> Sample:
    preprocess, names = task.spec.preprocess, list[str]()
    spool, skipped, warnings, repeated = Spool(preprocess.crop, preprocess.layers), list[str](), list[str](), 0
    for pool in pools:
        most = task.most_images // len(pools)
        drawn, full = pool.subset(_random_order(pool.names, most, seed)), len(names) + most
        stream = Stream(drawn.pictures, preprocess, all_may_fail=pool is not pools[-1])
        for position, picture in stream:
            if used and short_digest(picture) in used:
                repeated += 1
                continue
            names.append(drawn.names[position])
            spool.append(picture)
            if len(names) == full:
                break
        skipped += stream.skipped
        warnings += stream.warnings

    row_of = {name: row for row, name in enumerate(listed.names)}
    rows = [row_of[name] for name in names]
    splits = np.array(listed.splits, object)[rows]
    unknown, pictures = {"labels": task.unlabelled(len(rows)), "splits": splits}, [listed.pictures[row] for row in rows]
    images = LabelledImages.of(spool, preprocess, names, scored=task.scored, **unknown)
    images = replace(images, labels=labels(rows, images), off_canvas=of_other_sizes(pictures, preprocess))
    images = replace(images, fast=images.numbers.copy())
    for row, picture in decoding.pictures(pictures, preprocess):
        images.fast[row] = len(spool)
        spool.append(picture)
    beside_training = "train" in listed.splits and "train" not in pools[-1].splits
    notes = [*listed.notes, *reading_notes(skipped, warnings)]
    return Sample(task, images, listed, beside_training, caveats, notes, skipped, repeated)


def _random_order(names: list[str], most: int, seed: int) -> np.ndarray:
    """Where only some are drawn, each name decides its own place, so that adding images displaces few."""
    if len(names) <= most:
        return np.random.default_rng(seed).permutation(len(names))
    return np.argsort([hashlib.sha256(os.fsencode(f"{seed} {name}")).hexdigest() for name in names])


def _listed(images: Pictures | Listing | None, task: Task) -> tuple[Dataset, LabelReader]:
    if isinstance(images, Listing):
        return task.folder_labels(images)
    pictures = list[Picture]()
    for image in [] if images is None else given_pictures(images):
        pictures += find_images(image) if isinstance(image, Path) else [image]
    if images is not None and not pictures:
        raise TersaError("The list of images is empty. Pass some, or None to use sample photos.")
    count = len(pictures)
    listed = Dataset(_names(pictures), pictures, [None] * count, [UNLABELLED] * count, [])
    return listed, lambda rows, _: task.unlabelled(len(rows))


def _names(pictures: list[Picture]) -> list[str]:
    """A file's name is its path from the folder that holds them all."""
    files = [picture for picture in pictures if isinstance(picture, Path)]
    root = os.path.commonpath([file.absolute().parent for file in files]) if files else ""
    return [
        Path(os.path.relpath(picture, root)).as_posix() if isinstance(picture, Path) else f"image {index}"
        for index, picture in enumerate(pictures)
    ]
