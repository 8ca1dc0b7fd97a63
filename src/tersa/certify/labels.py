"""The labels that the certificate may use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import scipy

from tersa.certify.agreement import BY_CHANCE, Informedness, better_order
from tersa.certify.budget import Budget, DecisionBudget
from tersa.certify.classes import class_names, memberships
from tersa.certify.images import LabelledImages
from tersa.certify.sample import Sample
from tersa.certify.task import Task
from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.listing import LabelTable
from tersa.errors import TersaError

SHORT_TABLE = 20  # labels; with fewer, a table is taken for a review, whatever share of the images it covers
LEAST_RIGHT = 0.05  # of a review's labels, for the original
NAMED_MOVES = 4


@dataclass(frozen=True)
class GivenLabels:
    """The table of --labels."""

    by_name: dict[str, np.ndarray]  # for the images that have any
    table: Dataset


def labelled(labels: np.ndarray) -> np.ndarray:
    """For each image, whether it has any label."""
    return (labels != UNLABELLED).any(tuple(range(1, labels.ndim)))


def read_labels(file: Path, sample: Sample) -> GivenLabels:
    """Reads the table of --labels."""
    task = sample.task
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


def with_labels(
    images: LabelledImages, given: GivenLabels | None, task: Task, budget: Budget, notes: list[str]
) -> LabelledImages:
    """Keeps the labels that the original bears out, and stops at wrong ones. The table overrules the folder."""
    if not isinstance(budget, DecisionBudget):
        return images
    stated = np.full_like(images.labels, UNLABELLED)
    if given:
        notes += given.table.notes
        for row, name in enumerate(images.names):
            stated[row] = given.by_name.get(name, UNLABELLED)
    in_folder = np.where(stated == UNLABELLED, images.labels, UNLABELLED)
    names = class_names(task)
    of_folder = LabelCheck(images, budget, names, "in the folder", "To use none of them, pass --no-folder-labels.")
    of_table = LabelCheck(images, budget, names, "of --labels", "To use none of them, leave out --labels.")
    is_review = labelled(stated).sum() < SHORT_TABLE or (stated != UNLABELLED).mean() <= 0.5
    in_folder = of_folder.credible(in_folder, notes)
    if is_review:
        of_table.check_review(stated, by_position=bool(given and given.table.by_position))
    else:
        stated = of_table.credible(stated, notes)
    return replace(images, labels=np.where(stated == UNLABELLED, in_folder, stated))


def bear_out(logits: np.ndarray, labels: np.ndarray, task: Task, budget: DecisionBudget) -> bool:
    """Whether the original agrees with these labels far above chance, and in no other order more."""
    if not (known := labelled(labels)).any():
        return False
    stated, answers = (memberships(one[known], len(class_names(task))) for one in (labels, budget.decisions(logits)))
    agreement = Informedness.of(stated, answers)
    return agreement.high and not len(agreement.unrelated) and not better_order(stated, answers)


def agreeing_with(logits: np.ndarray, labels: np.ndarray, budget: DecisionBudget) -> np.ndarray:
    """Moves logits, where they need it, until they give each label with their usual margin."""
    margin = np.median(budget.gaps(logits, logits))
    if budget.multilabel:
        return np.select([labels == 1, labels == 0], [logits.clip(min=margin), logits.clip(max=-margin)], logits)
    own = labels[:, None] == np.arange(logits.shape[1])
    rivals = np.where(own, -np.inf, logits).max(1, keepdims=True)
    return np.where(own, np.maximum(logits, rivals + margin), logits).astype(logits.dtype)


@dataclass(frozen=True)
class LabelCheck:
    """Holds the labels from one place against the original's answers."""

    images: LabelledImages
    budget: DecisionBudget
    names: Sequence[str]
    where: str
    cure: str

    def credible(self, labels: np.ndarray, notes: list[str]) -> np.ndarray:
        """Labels of ordinary images go unused, unless they agree with the original far above chance."""
        if not (known := labelled(labels)).any():
            return labels
        splits = dict.fromkeys(self.images.splits[known])
        for split in splits if len(splits) > 1 else ():  # each may number its classes in its own way
            self._refuse_wrong(labels, known & (self.images.splits == split))
        agreement = self._refuse_wrong(labels, known)
        if not agreement.high:
            notes.append(
                f"The labels {self.where} go unused: they are too few, or agree too seldom with the original, to show "
                "that they are its classes."
            )
            return np.full_like(labels, UNLABELLED)
        if not len(unrelated := agreement.unrelated):
            return labels
        named = ", ".join(repr(self.names[index]) for index in unrelated[:NAMED_MOVES])
        notes.append(f"The labels {self.where} for {named} go unused, as the original agrees with them only by chance.")
        return np.where(np.isin(labels if labels.ndim == 1 else range(labels.shape[1]), unrelated), UNLABELLED, labels)

    def check_review(self, labels: np.ndarray, by_position: bool) -> None:
        """On the hard images of a review, the original may well be wrong. It is still seldom far off.

        Numbers that favour the new model could as well be in another order. Only names have one reading.
        """
        if not (known := labelled(labels)).any():
            return
        logits = self.images.original
        margins = self.budget.gaps(logits, logits)
        self._refuse_wrong(labels, known & (margins > np.median(margins)))
        stated, answers = self._memberships(labels, known)
        if by_position and (moves := better_order(stated, answers)):
            raise self._two_readings(stated, answers, moves)
        if labels.ndim == 1:
            ranks = (logits[known] > np.take_along_axis(logits[known], labels[known, None], 1)).sum(1)
            best = max(len(self.names) // 5, 2)
            halfway = (1 + best / len(self.names)) / 2  # from chance to all, of the labels that are among its best
            far_off = scipy.stats.binom.cdf((ranks < best).sum(), len(ranks), halfway) < BY_CHANCE
            if far_off or (len(ranks) >= SHORT_TABLE and (ranks == 0).mean() < LEAST_RIGHT):
                raise self._near_chance(stated, answers)

    def _refuse_wrong(self, labels: np.ndarray, rows: np.ndarray) -> Informedness:
        """Stops if these rows' labels surely fit other classes better, or surely fit none."""
        stated, answers = self._memberships(labels, rows)
        moves, reordered = better_order(stated, answers), answers.copy()
        reordered[:, list(moves)] = answers[:, list(moves.values())]
        if (agreement := Informedness.of(stated, reordered)).low:
            raise self._near_chance(stated, answers)
        if moves:
            raise self._two_readings(stated, answers, moves)
        return agreement

    def _memberships(self, labels: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By these labels, and by the original."""
        decisions = self.budget.decisions(self.images.original[rows])
        return memberships(labels[rows], len(self.names)), memberships(decisions, len(self.names))

    def _two_readings(self, stated: np.ndarray, answers: np.ndarray, moves: dict[int, int]) -> TersaError:
        meant = [f"{self.names[old]!r} meant {self.names[new]!r}" for old, new in moves.items()]
        return TersaError(
            f"The labels {self.where} have two readings. As they stand, the original gets {_right(stated, answers)} of "
            f"them right. It would get more if {', '.join(meant[:NAMED_MOVES])}"
            f"{', and so on' * (len(meant) > NAMED_MOVES)}. Say which is meant: give each image the model's own name "
            f"for its class. {self.cure}"
        )

    def _near_chance(self, stated: np.ndarray, answers: np.ndarray) -> TersaError:
        return TersaError(
            f"The original gets {_right(stated, answers)} of the labels {self.where} right, which is not far above "
            "chance. Either they are not its classes, as with the numbers of cameras, or the model does poorly on "
            "these images. Such labels would hide what a faster model loses, so correct them or the model's options. "
            f"{self.cure}"
        )


def _right(stated: np.ndarray, answers: np.ndarray) -> str:
    return f"{answers[stated == 1].sum() / max((stated == 1).sum(), 1):.0%}"
