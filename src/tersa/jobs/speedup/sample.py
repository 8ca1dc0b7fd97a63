"""Reads the user's images once, in a random order, and without their copies."""

import hashlib
import os
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.images import Pictures, find_images, given_pictures
from tersa.data.listing import Listing
from tersa.data.near_copies import Seen, short_digest
from tersa.data.samples import sample_crops
from tersa.data.spool import Spool
from tersa.data.stream import Stream, reading_notes
from tersa.errors import TersaError
from tersa.jobs.speedup.images import Part
from tersa.models.picture import Picture
from tersa.tasks.base import InferenceTask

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
    seen: Seen  # in this run and in earlier ones
    repeated: int = 0  # images that were left out, as an earlier run had used them

    @property
    def own(self) -> Part:
        return self.images[self.crops :]


def most_images(task: InferenceTask) -> int:
    """Returns how many images are drawn at most."""
    return MOST_FOR_DECISIONS if task.drafts else MOST_FOR_OTHERS


def draw_sample(
    images: Images | Listing, task: InferenceTask, seed: int, earlier: Seen | None = None, only_new: bool = False
) -> Sample:
    """Draws the images, and keeps one of any near-copies. With `only_new`, it keeps none that was seen `earlier`."""
    preprocess, (listed, labels), earlier = task.spec.preprocess, _listed(images, task), earlier or Seen()
    spool, notes, skipped, warnings = Spool(preprocess.crop, preprocess.layers), list(listed.notes), [], []
    names, ends, unwanted, repeated = list[str](), list[int](), set(earlier.digests.tolist() if only_new else ()), 0
    for pool in (pools := _pools(listed)):
        most = most_images(task) // len(pools)
        drawn, full = pool.subset(_random_order(pool.names, most, seed)), len(names) + most
        stream = Stream(drawn.pictures, preprocess, all_may_fail=pool is not pools[-1])
        for position, picture in stream:
            if unwanted and short_digest(picture) in unwanted:
                repeated += 1
                continue
            names.append(drawn.names[position])
            spool.append(picture)
            if len(names) == full:
                break
        skipped += stream.skipped
        warnings += stream.warnings
        ends.append(len(names))
    notes += reading_notes(skipped, warnings)

    rows = dict(zip(listed.names, range(len(listed)), strict=True))
    whole = replace(Part.of(spool, preprocess, names), scored=task.scored)
    seen = earlier.adding(whole.source, whole.digests)
    whole = replace(whole, labels=labels[[rows[name] for name in names]], groups=seen.groups_of(whole.digests))
    new = np.flatnonzero(~np.isin(whole.groups, earlier.groups if only_new else earlier.groups[:0]))
    kept = new[_one_of_each_group(whole[new])]
    if copies := len(new) - len(kept):
        notes.append(f"Images left out as copies or near-copies of others: {copies}.")
    validation = int((kept >= ends[0]).sum()) if len(pools) > 1 else 0
    if min(validation, len(kept) - validation) < SAMPLE_CROPS:  # too few of one split were readable and distinct
        validation = 0
    if validation or (len(pools) == 1 and pools[0] is not listed):
        notes.append("The certificate is from the validation split only: a model is surer of what it was trained on.")
    elif listed.split("train"):
        notes.append("Training images were used. If the model was trained on them, it may lose more on new ones.")
    return Sample(whole[kept], 0, validation, listed, notes, skipped, seen, repeated + len(whole) - len(new))


def with_sample_photos(sample: Sample, task: InferenceTask) -> Sample:
    """Adds sample photos, if the user's images are too few to spare any for the search."""
    if len(own := sample.own) >= FEWEST_TO_SPLIT:
        return sample
    crops = dict(islice(sample_crops(2 * SAMPLE_CROPS).items(), SAMPLE_CROPS if own else None))
    pictures = [*map(own.preprocess.from_rgb, crops.values()), *own.pictures]
    labels = np.concatenate([task.unlabelled(len(crops)), own.labels])
    images = replace(Part.of(pictures, own.preprocess, [*crops, *own.names]), labels=labels, scored=task.scored)
    return replace(sample, images=images, crops=len(crops))


def _random_order(names: list[str], most: int, seed: int) -> np.ndarray:
    """Where only some are drawn, each name decides its own place, so that adding images displaces few."""
    if len(names) <= most:
        return np.random.default_rng(seed).permutation(len(names))
    return np.argsort([hashlib.sha256(os.fsencode(f"{seed} {name}")).hexdigest() for name in names])


def _one_of_each_group(images: Part) -> np.ndarray:
    """Their positions. The first that was ever seen stands for its near-copies, if it is here."""
    preferred = np.argsort(images.digests != images.groups, kind="stable")
    return np.sort(preferred[np.unique(images.groups[preferred], return_index=True)[1]])


def _pools(listed: Dataset) -> list[Dataset]:
    """What to draw from: all of the images, or else a training split and then a validation split."""
    training, validation = listed.split("train"), listed.split("validation")
    if len(validation) >= FEWEST_VALIDATION:
        return [training, validation] if len(training) >= FEWEST_TO_SPLIT else [validation]
    return [listed] if listed else []


def _listed(images: Images | Listing, task: InferenceTask) -> tuple[Dataset, np.ndarray]:
    if isinstance(images, Listing):
        return task.known_labels(images)
    pictures = list[Picture]()
    for image in [] if images is None else given_pictures(images):
        pictures += find_images(image) if isinstance(image, Path) else [image]
    if images is not None and not pictures:
        raise TersaError("The list of images is empty. Pass some, or None to use sample photos.")
    count = len(pictures)
    return Dataset(_names(pictures), pictures, [None] * count, [UNLABELLED] * count, []), task.unlabelled(count)


def _names(pictures: list[Picture]) -> list[str]:
    """A file's name is its path from the folder that holds them all."""
    files = [picture for picture in pictures if isinstance(picture, Path)]
    root = os.path.commonpath([file.absolute().parent for file in files]) if files else ""
    return [
        Path(os.path.relpath(picture, root)).as_posix() if isinstance(picture, Path) else f"image {index}"
        for index, picture in enumerate(pictures)
    ]
