"""Holds labels against the original's answers. Wrong ones would hide a model's losses, or turn them into gains."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import numpy as np

from tersa.certify.agreement import BY_CHANCE, FAR_ABOVE_CHANCE, NEAR_CHANCE, SURELY, Informedness, better_order
from tersa.certify.budget import Budget, DecisionBudget, is_known, labelled
from tersa.certify.classes import memberships
from tersa.data.dataset import UNLABELLED
from tersa.errors import TersaError
from tersa.lazy import scipy
from tersa.measure.box_matches import MATCHING_IOU, WAVERING, overlaps, scoring
from tersa.models.network_spec import LABEL, LABELLED, SCORE, USUAL_SCORE

SHORT_TABLE = 20  # labels; with fewer, a table is taken for a review, whatever share of the images it covers
LEAST_RIGHT = 0.05  # of a review's labels, for the original
NAMED_MOVES = 4
OTHER_UNIT = 0.25  # of R²; values that the original would fit this much better, once rescaled, have two readings


@dataclass(frozen=True)
class LabelCheck:
    """For the labels from one place. Arrays have a row per image."""

    original: np.ndarray
    splits: np.ndarray
    budget: Budget
    names: Sequence[str]  # of the classes, or of the outputs
    where: str = ""
    cure: str = ""

    def credible(self, labels: np.ndarray, notes: list[str]) -> np.ndarray:
        """Labels of ordinary images go unused, unless they agree with the original far above chance."""
        raise NotImplementedError

    def credible_table(self, labels: np.ndarray, by_position: bool, notes: list[str]) -> np.ndarray:
        """The same for the table of --labels."""
        return self.credible(labels, notes)

    def _too_few(self, which: str = "") -> str:
        return (
            f"The labels {self.where}{which} go unused: they are too few, or agree too seldom with the original, to "
            "show that they are its own."
        )

    def _fit_their_images(self, leads: np.ndarray, what: str) -> bool:
        """From how much better each image's labels fit it than another. It stops if they surely do not."""
        better, differing = (leads > 0).sum(), np.count_nonzero(leads)
        if scipy.stats.binom.cdf(better, differing, (1 + FAR_ABOVE_CHANCE) / 2) < BY_CHANCE:
            finding = f"Of the {what} {self.where}, {better / differing:.0%} fit their own image better than another"
            raise self._near_chance(finding, "they belong to other images")
        return bool(scipy.stats.binom.sf(better - 1, differing, 0.5) < BY_CHANCE)

    def _near_chance(self, finding: str, cause: str) -> TersaError:
        return TersaError(
            f"{finding}, which is not far above chance. Either {cause}, or the model does poorly on these images. Such "
            f"labels would hide what a faster model loses, so correct them or the model's options. {self.cure}"
        )


class ClassCheck(LabelCheck):
    """For a class, or a set of labels, for each image."""

    naming: ClassVar[str] = "give each image the model's own name for its class"

    def credible(self, labels: np.ndarray, notes: list[str]) -> np.ndarray:
        if not (known := labelled(labels)).any():
            return labels
        splits = dict.fromkeys(self.splits[known])
        for split in splits if len(splits) > 1 else ():  # each may number its classes in its own way
            self._refuse_wrong(labels, known & (self.splits == split))
        agreement = self._refuse_wrong(labels, known)
        if not agreement.high:
            notes.append(self._too_few())
            return np.full_like(labels, np.nan if labels.dtype.kind == "f" else UNLABELLED)
        if not len(unrelated := agreement.unrelated):
            return labels
        named = ", ".join(repr(self.names[index]) for index in unrelated[:NAMED_MOVES])
        notes.append(f"The labels {self.where} for {named} go unused, as the original agrees with them only by chance.")
        return self._without(labels, unrelated)

    def credible_table(self, labels: np.ndarray, by_position: bool, notes: list[str]) -> np.ndarray:
        if labelled(labels).sum() >= SHORT_TABLE and is_known(labels).mean() > 0.5:
            return self.credible(labels, notes)
        self._check_review(labels, by_position)
        return labels

    def _check_review(self, labels: np.ndarray, by_position: bool) -> None:
        """On the hard images of a review, the original may well be wrong. It is still seldom far off.

        Numbers that favour the new model could as well be in another order. Only names have one reading.
        """
        if not (known := labelled(labels)).any():
            return
        logits = self.original
        margins = cast(DecisionBudget, self.budget).gaps(logits, logits)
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
                raise self._seldom_right(stated, answers)

    def _refuse_wrong(self, labels: np.ndarray, rows: np.ndarray) -> Informedness:
        """Stops if these rows' labels surely fit other classes better, or surely fit none."""
        stated, answers = self._memberships(labels, rows)
        moves, reordered = better_order(stated, answers), answers.copy()
        reordered[:, list(moves)] = answers[:, list(moves.values())]
        if (agreement := Informedness.of(stated, reordered)).low:
            raise self._seldom_right(stated, answers)
        if moves:
            raise self._two_readings(stated, answers, moves)
        return agreement

    def _memberships(self, labels: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By these labels, and by the original."""
        decisions = cast(DecisionBudget, self.budget).decisions(self.original[rows])
        return memberships(labels[rows], len(self.names)), memberships(decisions, len(self.names))

    def _without(self, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return np.where(np.isin(labels if labels.ndim == 1 else range(labels.shape[1]), classes), UNLABELLED, labels)

    def _two_readings(self, stated: np.ndarray, answers: np.ndarray, moves: dict[int, int]) -> TersaError:
        meant = [f"{self.names[old]!r} meant {self.names[new]!r}" for old, new in moves.items()]
        return TersaError(
            f"The labels {self.where} have two readings. As they stand, the original gets {_right(stated, answers)} of "
            f"them right. It would get more if {', '.join(meant[:NAMED_MOVES])}"
            f"{', and so on' * (len(meant) > NAMED_MOVES)}. Say which is meant: {self.naming}. {self.cure}"
        )

    def _seldom_right(self, stated: np.ndarray, answers: np.ndarray) -> TersaError:
        finding = f"The original gets {_right(stated, answers)} of the labels {self.where} right"
        return self._near_chance(finding, "they are not its classes, as with the numbers of cameras")


class MaskCheck(ClassCheck):
    """Each class in each mask is one label. The original's answer to it is the class that overlaps it best."""

    naming = "name the masks' values in a _classes.csv, or say where they start with --reduce-labels or its opposite"

    def _refuse_wrong(self, labels: np.ndarray, rows: np.ndarray) -> Informedness:
        """A class that fills most of every picture overlaps any mask, so each must also fit its own image best."""
        agreement, masks, own = super()._refuse_wrong(labels, rows), labels[rows], self.original[rows]
        self._fit_their_images((masks == own).sum((1, 2)) - (masks == np.roll(own, 1, 0)).sum((1, 2)), "masks")
        return agreement

    def _memberships(self, labels: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        regions = np.concatenate(list(map(_best_overlaps, labels[rows], self.original[rows])))
        return memberships(regions[:, 0], len(self.names)), memberships(regions[:, 1], len(self.names))

    def _without(self, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """The original's pixels stand in for them, so that a change counts as lost."""
        concerned = np.isin(labels, classes) | np.isin(self.original, classes)
        return np.where(concerned & is_known(labels), self.original, labels)


@dataclass(frozen=True)
class BoxCheck(ClassCheck):
    """The original's answer to a true box is the class of its own box there, if it has one."""

    min_score: float = USUAL_SCORE

    def credible(self, labels: np.ndarray, notes: list[str]) -> np.ndarray:
        if not (known := labelled(labels)).any():
            return labels
        boxes, own = labels[known], self.original[known]
        counts = (np.array(list(map(len, map(self._pairs, boxes, rows)))) for rows in (own, np.roll(own, 1, 0)))
        if not self._fit_their_images(np.subtract(*counts), "boxes"):
            notes.append(self._too_few())
            return np.full_like(labels, np.nan)
        for split in dict.fromkeys(self.splits[known]):  # each may number its classes in its own way
            stated, answers = self._memberships(labels, known & (self.splits == split))
            if moves := better_order(stated, answers):
                raise self._two_readings(stated, answers, moves)
            if scipy.stats.binom.cdf(answers[stated == 1].sum(), len(stated), FAR_ABOVE_CHANCE) < BY_CHANCE:
                raise self._seldom_right(stated, answers)
        return self._completed(labels, known)

    def _pairs(self, truth: np.ndarray, found: np.ndarray) -> np.ndarray:
        """A row for each true box that the original finds: its class, and that of the best box found there."""
        truth, found = scoring(truth, LABELLED), scoring(found, WAVERING * self.min_score)
        scores = (overlaps(found, truth) >= MATCHING_IOU) * found[:, SCORE, None]
        answers = found[scores.argmax(0), LABEL] if len(found) else truth[:, LABEL]
        return np.stack([truth[:, LABEL], answers], 1)[scores.any(0)].astype(np.int64)

    def _memberships(self, labels: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pairs = np.concatenate(list(map(self._pairs, labels[rows], self.original[rows])))
        return memberships(pairs[:, 0], len(self.names)), memberships(pairs[:, 1], len(self.names))

    def _completed(self, labels: np.ndarray, known: np.ndarray) -> np.ndarray:
        """The original's boxes stand in for each class that nobody drew, so that a change in it counts as lost."""
        labels, drawn = labels.copy(), np.unique(labels[labels[..., SCORE] == LABELLED][:, LABEL])
        for image in np.flatnonzero(known):
            free, own = np.flatnonzero(labels[image, :, SCORE] == 0), self.original[image]
            others = own[~np.isin(own[:, LABEL], drawn)][: len(free)]
            labels[image, free[: len(others)]] = others
        return labels


class ValueCheck(LabelCheck):
    """For each output by itself. True values are often noisy, so it is enough that they correlate, in the same unit."""

    def credible(self, labels: np.ndarray, notes: list[str]) -> np.ndarray:
        labels = labels.copy()
        for output, name in enumerate(self.names):
            values = labels[..., output]
            if labelled(values).any() and not self._follows(values, self.original[..., output], name):
                notes.append(self._too_few(f" for {name!r}"))
                values[:] = np.nan
        return labels

    def _follows(self, values: np.ndarray, outputs: np.ndarray, name: str) -> bool:
        """Whether the two surely correlate. The interval is Fisher's."""
        images, known = labelled(values).sum(), is_known(values)
        values, outputs = values[known].astype(np.float64), outputs[known].astype(np.float64)
        if images <= 3 or not (np.ptp(values) and np.ptp(outputs)):
            return False
        fit, margin = scipy.stats.linregress(outputs, values), SURELY / np.sqrt(images - 3)
        least, most = np.tanh(np.arctanh(0.9999 * fit.rvalue) + np.array([-margin, margin]))
        if most < NEAR_CHANCE:
            finding = f"The original's {name!r} has a correlation of {fit.rvalue:.2f} with the labels {self.where}"
            raise self._near_chance(finding, "they are another quantity")
        if least <= 0:
            return False
        if fit.rvalue**2 - (explained := 1 - ((outputs - values) ** 2).mean() / values.var()) > OTHER_UNIT:
            raise TersaError(
                f"The labels {self.where} for {name!r} have two readings. As they stand, the original's R² is "
                f"{explained:.2g}. It would be {fit.rvalue**2:.2f} if they were in another unit: {fit.slope:.4g} times "
                f"its output, plus {fit.intercept:.4g}. Give them in the model's own unit. {self.cure}"
            )
        return True


def _right(stated: np.ndarray, answers: np.ndarray) -> str:
    return f"{answers[stated == 1].sum() / max((stated == 1).sum(), 1):.0%}"


def _best_overlaps(mask: np.ndarray, found: np.ndarray) -> np.ndarray:
    """A row for each class in a true mask: that class, and the found one that has the highest IoU with it."""
    known = is_known(mask)
    (true_classes, found_classes), shared = scipy.stats.contingency.crosstab(mask[known], found[known])
    ious = shared / (shared.sum(0) + shared.sum(1, keepdims=True) - shared)
    return np.stack([true_classes, found_classes[ious.argmax(1)]], 1).astype(np.int64)
