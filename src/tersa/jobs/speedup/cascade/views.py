"""What a draft learns from, beside the images as they are."""

import time
from dataclasses import replace

import numpy as np

from tersa.certify.budget import Budget
from tersa.certify.images import ImageSet, Reference
from tersa.data.augment import turned
from tersa.data.spool import Spool
from tersa.progress import notice, showing_progress
from tersa.tasks.heads import Head

ASKED_IMAGES = 32
MOST_MIXED = 8  # views for each image
ONLY_TURNED = 0.4  # of the views with a turn
AT_ONCE = 128

Orientation = tuple[bool, int]  # whether a picture is mirrored, and its quarter turns


def orientations(teacher: Reference, images: ImageSet, head: Head, budget: Budget) -> list[Orientation]:
    """Finds the turns and mirrorings that keep the original's answers. Leaves have no up, but digits do."""

    def keeps(mirrored: bool, turns: int) -> bool:
        pictures = [turned(picture, mirrored, turns) for picture in some.pictures]
        views = ImageSet.of(pictures, images.preprocess, scored=images.scored)
        expected = np.stack([head.turned(one, mirrored, turns) for one in some.original])
        return head.alike(expected, teacher(views), budget)

    some, (height, width) = images[:ASKED_IMAGES], images.preprocess.crop
    step = 1 if height == width else 2
    mirrors, turns = [False, True] if keeps(True, 0) else [False], range(0, 4, step) if keeps(False, step) else [0]
    return [(mirrored, count) for mirrored in mirrors for count in turns]


def mixed_views(images: ImageSet, turns: list[Orientation], teacher: Reference, seconds: float, seed: int) -> ImageSet:
    """Turned images, and blends of two (mixup), which the teacher labels until its time is up."""
    notice(f"The original labels mixed views for the draft, for up to {seconds:.0f} s")
    random, deadline = np.random.default_rng(seed), time.monotonic() + seconds
    spool, outputs = Spool(images.preprocess.crop, images.preprocess.layers), list[np.ndarray]()
    while len(spool) < MOST_MIXED * len(images) and (not outputs or time.monotonic() < deadline):
        views = [_mixed(images, (len(spool) + row) % len(images), turns, random) for row in range(AT_ONCE)]
        with showing_progress(False):
            outputs.append(teacher(ImageSet.of(views, images.preprocess, scored=images.scored)))
        for view in views:
            spool.append(view)
    return replace(ImageSet.of(spool, images.preprocess), original=np.concatenate(outputs))


def _mixed(images: ImageSet, row: int, turns: list[Orientation], random: np.random.Generator) -> np.ndarray:
    """The image turned, or else upright and blended with another."""
    picture, (mirrored, quarters) = images.picture(row), turns[random.integers(len(turns))]
    if quarters and random.random() < ONLY_TURNED:
        return np.ascontiguousarray(turned(picture, mirrored, quarters))
    other = turned(images.picture(int(random.integers(len(images)))), mirrored, quarters)
    share = np.float32(random.uniform(0.5, 1))
    return (share * picture + (1 - share) * other).round().astype(np.uint8)
