"""The labels that the certificate may use."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.listing import LabelTable
from tersa.errors import TersaError
from tersa.jobs.speedup.images import Part
from tersa.jobs.speedup.sample import Sample
from tersa.tasks.base import InferenceTask

FEWEST_TO_CHECK = 20


@dataclass(frozen=True)
class GivenLabels:
    """Of --labels."""

    by_name: dict[str, np.ndarray]  # for the images that have any
    table: Dataset


def labelled(labels: np.ndarray) -> np.ndarray:
    """For each image, whether it has any label."""
    return (labels != UNLABELLED).any(tuple(range(1, labels.ndim)))


def read_labels(file: Path, sample: Sample, task: InferenceTask) -> GivenLabels:
    """Reads the table of --labels."""
    if not task.drafts:
        raise TersaError(f"The budget of the task {task.name} uses no labels, so leave out --labels.")
    if not sample.listed:
        raise TersaError("--labels needs the images that it labels. Pass their folder too.")
    table, labels = task.known_labels(LabelTable(file, sample.listed.names))
    if not (rows := np.flatnonzero(labelled(labels))).size:
        cure = f"Put a class in its column `label`, such as {(task.labels or ())[0]!r}."
        cure = cure if task.classes else "Give it a column for each output, with 1, 0 or nothing in each cell."
        raise TersaError(" ".join([f"{file} gives no image a label.", *table.notes, cure]))
    return GivenLabels({table.names[row]: labels[row] for row in rows}, table)


def with_labels(sample: Sample, given: GivenLabels | None) -> Sample:
    """Gives the images those labels that the original's outputs make credible. The table overrules the folder."""
    images, notes = sample.images, [*sample.notes, *(given.table.notes if given else [])]
    labels = _credible(images, images.labels, "in the folder", notes)
    if given:
        stated = np.full_like(labels, UNLABELLED)
        for row, name in enumerate(sample.own.names, sample.crops):
            stated[row] = given.by_name.get(name, UNLABELLED)
        if stated.ndim == 1 or (stated != UNLABELLED).mean() > 0.5:  # on close calls alone, a yes or no is even odds
            stated = _credible(images, stated, "of --labels", notes)
        labels = np.where(stated == UNLABELLED, labels, stated)
    return replace(sample, images=replace(images, labels=labels), notes=notes)


def _credible(images: Part, labels: np.ndarray, where: str, notes: list[str]) -> np.ndarray:
    """Labels of other classes would make both models wrong, and so hide every loss."""
    known = labelled(labels)
    if known.sum() < FEWEST_TO_CHECK:
        return labels
    right, credible = (_one_each if labels.ndim == 1 else _any_number)(images.original[known], labels[known])
    if credible:
        return labels
    notes.append(
        f"The original gets {right:.0%} of the labels {where} right. They seem not to be its classes, and go unused."
    )
    return np.full_like(labels, UNLABELLED)


def _one_each(logits: np.ndarray, labels: np.ndarray) -> tuple[float, bool]:
    """A review holds only hard images, so the original need not be right on most: the label must be among its best."""
    ranks = (logits > np.take_along_axis(logits, labels[:, None], 1)).sum(1)
    right, near = (ranks == 0).mean(), (ranks < max(logits.shape[1] // 5, 2)).mean()
    return right, right >= 0.05 and near >= 0.5


def _any_number(logits: np.ndarray, labels: np.ndarray) -> tuple[float, bool]:
    """The original must say yes clearly more often where the label does than where it does not."""
    found, imagined = ((logits[labels == truth] >= 0).sum() / max((labels == truth).sum(), 1) for truth in (1, 0))
    return found, found - imagined >= 0.25
