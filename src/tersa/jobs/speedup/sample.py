"""Reads the user's images once, in a random order, and without their copies."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.images import Pictures, find_images, given_pictures
from tersa.data.listing import Listing
from tersa.data.near_copies import near_copies
from tersa.data.samples import sample_crops
from tersa.data.spool import Spool, Spooled
from tersa.data.stream import Stream, picture_digest, reading_notes
from tersa.errors import TersaError
from tersa.jobs.speedup.images import Part
from tersa.jobs.tasks.base import InferenceTask
from tersa.models.picture import Picture

Images = Pictures | None

MOST_FOR_DECISIONS, MOST_FOR_OTHERS = 4000, 1000  # images; a loss that is rare and large needs more to bound it
FEWEST_TO_SPLIT = 80  # with fewer, sample photos guide the search
FEWEST_VALIDATION = 200  # with so many, the validation split alone calibrates
SAMPLE_CROPS = 64


@dataclass(frozen=True)
class Sample:
    images: Part  # any sample photos come first
    crops: int  # how many of them are sample photos
    validation: int  # how many of them, at the end, are a validation split that alone calibrates
    listed: Dataset  # all that the user gave
    notes: list[str]  # which may name the user's files
    skipped: list[str]

    @property
    def own(self) -> Part:
        return self.images[self.crops :]

    @property
    def digest(self) -> str:
        own = self.own
        digests = (picture_digest(own.source[number]) for number in own.numbers)
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()


def most_images(task: InferenceTask) -> int:
    return MOST_FOR_DECISIONS if task.drafts else MOST_FOR_OTHERS


def draw_sample(images: Images | Listing, task: InferenceTask, seed: int) -> Sample:
    preprocess, listed = task.spec.preprocess, _listed(images, task.classes)
    spool, notes, skipped, warnings = Spool(preprocess.crop, preprocess.layers), list(listed.notes), [], []
    names, labels, ends = list[str](), list[int](), list[int]()
    pools = _pools(listed)
    for pool in pools:
        most = most_images(task) // len(pools)
        drawn = pool.subset(np.random.default_rng(seed).permutation(len(pool)))
        stream = Stream(drawn.pictures, preprocess, all_may_fail=pool is not pools[-1])
        for position, picture in islice(stream, most):
            names.append(drawn.names[position])
            labels.append(drawn.labels[position])
            spool.append(picture)
        skipped += stream.skipped
        warnings += stream.warnings
        ends.append(len(names))
    notes += reading_notes(skipped, warnings)

    kept = np.flatnonzero(~near_copies(Spooled(spool, range(len(names))))) if names else np.arange(0)
    if copies := len(names) - len(kept):
        notes.append(f"Images left out as copies or near-copies of others: {copies}.")
    validation = int((kept >= ends[0]).sum()) if len(pools) > 1 else 0
    if min(validation, len(kept) - validation) < SAMPLE_CROPS:  # too few of one split were readable and distinct
        validation = 0
    if validation or (len(pools) == 1 and pools[0] is not listed):
        notes.append("The certificate is from the validation split only: a model is surer of what it was trained on.")
    elif listed.split("train"):
        notes.append("Training images were used. If the model was trained on them, it may lose more on new ones.")

    crops = sample_crops(2 * SAMPLE_CROPS) if len(kept) < FEWEST_TO_SPLIT else {}
    for name, crop in islice(crops.items(), SAMPLE_CROPS if names else None):
        names.append(name)
        labels.append(UNLABELLED)
        spool.append(preprocess.from_rgb(crop))
    whole = Part.of(Spooled(spool, range(len(names))), preprocess, names)
    whole = replace(whole, labels=np.array(labels), scored=task.scored)
    first = np.arange(len(kept) + copies, len(names))
    return Sample(whole[np.concatenate([first, kept])], len(first), validation, listed, notes, skipped)


def _pools(listed: Dataset) -> list[Dataset]:
    """What to draw from: all of the images, or else a training split and then a validation split."""
    training, validation = listed.split("train"), listed.split("validation")
    if len(validation) >= FEWEST_VALIDATION:
        return [training, validation] if len(training) >= FEWEST_TO_SPLIT else [validation]
    return [listed] if listed else []


def _listed(images: Images | Listing, classes: Sequence[str] | None) -> Dataset:
    if isinstance(images, Listing):
        return images.matched(classes)
    pictures = list[Picture]()
    for image in [] if images is None else given_pictures(images):
        pictures += find_images(image) if isinstance(image, Path) else [image]
    if images is not None and not pictures:
        raise TersaError("The list of images is empty. Pass some, or None to use sample photos.")
    return Dataset(_names(pictures), pictures, [None] * len(pictures), [UNLABELLED] * len(pictures), [])


def _names(pictures: list[Picture]) -> list[str]:
    """A file's name is its path from the folder that holds them all."""
    files = [picture for picture in pictures if isinstance(picture, Path)]
    root = os.path.commonpath([file.absolute().parent for file in files]) if files else ""
    return [
        Path(os.path.relpath(picture, root)).as_posix() if isinstance(picture, Path) else f"image {index}"
        for index, picture in enumerate(pictures)
    ]
