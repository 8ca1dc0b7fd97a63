"""The labels that the certificate may use."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from tersa.certify.budget import Budget, is_known, labelled, presumed
from tersa.certify.images import ImageSet, LabelledImages
from tersa.certify.sample import Sample
from tersa.certify.task import Task
from tersa.data.dataset import Dataset
from tersa.data.listing import LabelTable
from tersa.errors import TersaError


@dataclass(frozen=True)
class GivenLabels:
    """The table of --labels."""

    by_name: dict[str, np.ndarray]  # for the images that have any
    table: Dataset

    def of(self, images: ImageSet, task: Task) -> np.ndarray:
        labels = task.unlabelled(len(images))
        for row, name in enumerate(images.names):
            labels[row] = self.by_name.get(name, labels[row])
        return labels


def read_labels(file: Path, sample: Sample) -> GivenLabels:
    """Reads the table of --labels."""
    task = sample.task
    if not task.table_form:
        reason = "takes its labels from the images' folder" if task.drafts else "uses no labels"
        raise TersaError(f"The budget of the task {task.name} {reason}, so leave out --labels.")
    if not sample.listed:
        raise TersaError("--labels needs the images that it labels. Pass their folder too.")
    table, labels = task.known_labels(LabelTable(file, sample.listed.names))
    if not (rows := np.flatnonzero(labelled(labels))).size:
        raise TersaError(" ".join([f"{file} gives no image a label.", *table.notes, task.table_form]))
    return GivenLabels({table.names[row]: labels[row] for row in rows}, table)


def with_labels(
    images: LabelledImages, given: GivenLabels | None, task: Task, budget: Budget, notes: list[str]
) -> LabelledImages:
    """Keeps the labels that the original bears out, and stops at wrong ones. The table overrules the folder."""
    if not task.drafts:
        return images
    check, unknown = partial(task.label_check, images.original, images.splits, budget), task.unlabelled(len(images))
    stated = given.of(images, task) if given else unknown
    notes += given.table.notes if given else []
    of_folder = check("in the folder", "To use none of them, pass --no-folder-labels.")
    in_folder = of_folder.credible(np.where(is_known(stated), unknown, images.labels), notes)
    if given:
        of_table = check("of --labels", "To use none of them, leave out --labels.")
        stated = of_table.credible_table(stated, given.table.by_position, notes)
    return replace(images, labels=presumed(in_folder, stated))


def borne_out(images: ImageSet, labels: np.ndarray, task: Task, budget: Budget) -> np.ndarray:
    """For images that do not certify. Wrong labels could only mislead the search there, so they just go unused."""
    with suppress(TersaError):
        return task.label_check(images.original, np.full(len(images), None), budget).credible(labels, [])
    return task.unlabelled(len(images))
