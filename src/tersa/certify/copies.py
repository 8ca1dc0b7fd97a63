"""Which images count as one. Pixels cannot tell video clips, whose like will not come again, from a fixed camera."""

from dataclasses import replace

import numpy as np

from tersa.certify.images import ImageSet, Reference
from tersa.certify.sample import Sample
from tersa.certify.task import Task
from tersa.data.near_copies import Seen
from tersa.errors import TersaError

READINGS = "keep", "merge"  # of --near-copies
MOST_UNASKED = 0.2  # of the images that could certify; with more near-copies, the user must choose the reading


def check_reading(near_copies: str | None) -> None:
    """Refuses an unknown --near-copies."""
    if near_copies not in (None, *READINGS):
        raise TersaError(f"near-copies must be keep or merge, not {near_copies!r}.")


def by_pixels(sample: Sample, earlier: Seen, near_copies: str | None) -> tuple[Sample, Seen]:
    """Gives pictures that look the same one group. With `keep`, only identical ones share it."""
    images = sample.images
    seen = earlier.adding(images.picture, images.digests)
    groups = images.digests if near_copies == "keep" else seen.groups_of(images.digests)
    return replace(sample, images=replace(images, groups=groups)), seen


def by_answers(sample: Sample, seen: Seen, reference: Reference) -> Sample:
    """Parts pictures that get different answers, as those are no copies. The first ever seen names each new group."""
    images = sample.images
    shared = np.flatnonzero(np.isin(images.groups, images.groups[images.groups != images.digests]))
    if not (sample.task.decides and len(shared)):
        return sample
    ranks = {digest: rank for rank, digest in enumerate(seen.digests)}
    rows = sorted(shared.tolist(), key=lambda row: ranks[images.digests[row]])
    answers = sample.task.mix(images[rows].answered_by(reference).original)
    groups, parts = images.groups.copy(), dict[np.uint64, dict[bytes, np.uint64]]()
    for row, answer in zip(rows, answers, strict=True):
        own = parts.setdefault(groups[row], {answer.tobytes(): groups[row]})
        groups[row] = own.setdefault(answer.tobytes(), images.digests[row])
    return replace(sample, images=replace(images, groups=groups))


def most_groups(images: ImageSet, task: Task) -> int:
    """How many groups `by_answers` could leave. It takes no run of the original to tell."""
    label_sets = min(2 ** len(task.labels or ()), len(images)) if task.decides else 1
    answers = len(task.classes) if task.classes else label_sets
    different = images[np.unique(images.digests, return_index=True)[1]]
    return int(np.minimum(np.unique(different.groups, return_counts=True)[1], answers).sum())


def one_of_each_group(images: ImageSet, used: np.ndarray | None = None) -> np.ndarray:
    """Their rows, but for the groups that are `used`. The first that was ever seen stands for its near-copies."""
    preferred = np.argsort(images.digests != images.groups, kind="stable")
    rows = np.sort(preferred[np.unique(images.groups[preferred], return_index=True)[1]])
    return rows if used is None else rows[~np.isin(images.groups[rows], used)]


def unstated_reading(images: ImageSet, independent: int) -> TersaError | None:
    """The question to ask, if too many of these are near-copies. Identical pictures have only one reading."""
    different = len(np.unique(images.digests))
    if different - independent <= MOST_UNASKED * different:
        return None
    return TersaError(
        f"At least {different - independent:,} of the {different:,} images that could certify are near-copies. If "
        "future images will look like these, as from a fixed camera, pass --near-copies keep, and each one counts. If "
        "they will not, as with frames of a few videos or augmented copies, pass --near-copies merge, and each group "
        "counts as one."
    )
