"""The labels that the certificate may use."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.listing import LabelTable
from tersa.errors import TersaError
from tersa.jobs.speedup.images import Part
from tersa.jobs.speedup.sample import Sample
from tersa.jobs.tasks.base import InferenceTask

FEWEST_TO_DOUBT = 20


def read_labels(file: Path, sample: Sample, task: InferenceTask) -> Dataset:
    """Of --labels, for all of the images that the user gave."""
    if task.classes is None:
        raise TersaError(f"The budget of the task {task.name} uses no labels, so leave out --labels.")
    if not sample.listed:
        raise TersaError("--labels needs the images that it labels. Pass their folder too.")
    table = LabelTable(file, sample.listed.names).matched(task.classes)
    if not table.labelled():
        cure = f"Put a class in its column `label`, such as {task.classes[0]!r}."
        raise TersaError(" ".join([f"{file} gives no image a label.", *table.notes, cure]))
    return table


def with_labels(sample: Sample, table: Dataset | None) -> Sample:
    """Once the original has run. The table's labels overrule the folder's."""
    images, notes = sample.images, [*sample.notes, *(table.notes if table else [])]
    labels = _credible(images, images.labels, "in the folder", notes)
    if table:
        by_name = dict(zip(table.names, table.labels, strict=True))
        given = np.array([UNLABELLED] * sample.crops + [by_name[name] for name in sample.own.names])
        given = _credible(images, given, "of --labels", notes)
        labels = np.where(given == UNLABELLED, labels, given)
    return replace(sample, images=replace(images, labels=labels), notes=notes)


def _credible(images: Part, labels: np.ndarray, where: str, notes: list[str]) -> np.ndarray:
    """Labels of other classes would make both models wrong, and so hide every loss.

    A review holds only hard images, so the original need not be right on most: the label must be among its best.
    """
    known = labels != UNLABELLED
    if known.sum() < FEWEST_TO_DOUBT:
        return labels
    logits = images.original[known]
    ranks = (logits > np.take_along_axis(logits, labels[known, None], 1)).sum(1)
    right, near = (ranks == 0).mean(), (ranks < max(logits.shape[1] // 5, 2)).mean()
    if right >= 0.05 and near >= 0.5:
        return labels
    notes.append(
        f"The original gets {right:.0%} of the labels {where} right. They seem not to be its classes, and go unused."
    )
    return np.full_like(labels, UNLABELLED)
