"""Any number of labels per image, or one yes-or-no output. The budget is on the decisions that flip."""

import math
import re
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tersa.certify.bounds import Condition, ratio_losses
from tersa.certify.budget import EXACT, Quality, Tolerance, decision_losses
from tersa.data.classes import ClassNames
from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.labelling import Labelling
from tersa.data.listing import Listing
from tersa.data.lookup import folded
from tersa.deploy.runner import Runner
from tersa.lazy import scipy
from tersa.measure.intervals import mean_estimate, ratio_estimate, share_estimate, with_interval
from tersa.models.outputs import probabilities, sigmoid
from tersa.models.picture import Picture
from tersa.tasks.base import HeldOut, InferenceTask, Row, RowOptions

if TYPE_CHECKING:
    from tersa.tasks.heads import Head

YES_OR_NO = {
    **dict.fromkeys(["1", "1.0", "true", "yes", "positive", "pos"], 1.0),
    **dict.fromkeys(["0", "0.0", "false", "no", "negative", "neg"], 0.0),
}
SEPARATORS = r"[|;]", r"[,\[\]'\"]", r"\s"  # between the labels in one cell, in the order that they are tried
THRESHOLDS = 0.2, 0.8  # few decisions flip at 0.5 alone, so the steadier figure is a mean over this range


class Multilabel(InferenceTask):
    name = reported = "multilabel"
    meaning = "Each output is for one label, which an image has if its sigmoid score is 0.5 or more"
    drafts = decides = has_classes = True
    table_form = "Give it a column for each output, with 1, 0 or nothing in each cell."
    most_images = 4000

    def scores(self, output: np.ndarray) -> np.ndarray:
        if self.spec.activation:
            return probabilities(output, self.spec.activation)
        return sigmoid(output.astype(np.float64))

    def rows(self, output: np.ndarray, options: RowOptions, picture: Picture) -> list[Row]:
        return [self.ranked(output, options.top) | {"labels": self.present(output)}]

    def present(self, output: np.ndarray) -> list[str]:
        said = self.decisions(output)
        return [(self.labels or ())[index] for index in np.argsort(-output, kind="stable") if said[index]]

    def decisions(self, outputs: np.ndarray) -> np.ndarray:
        return self.scores(outputs) >= 0.5 if self.spec.activation else outputs >= 0

    def answer(self, output: np.ndarray) -> Row:
        return super().answer(output) | {"label": ", ".join(self.present(output)) or "no label"}

    def mix(self, outputs: np.ndarray) -> np.ndarray:
        return outputs >= 0

    def unlabelled(self, images: int) -> np.ndarray:
        return np.full((images, len(self.labels or ())), UNLABELLED, np.int8)

    def known_labels(self, listing: Listing) -> tuple[Dataset, np.ndarray]:
        """An empty list of labels could be a row that was skipped, so it says nothing."""
        listed, targets = self.targets(listing)
        if targets.shape[1] > 1 and not listing.columns(self.labels or ()):
            targets[~(targets == 1).any(1)] = np.nan
        return listed, np.nan_to_num(targets, nan=UNLABELLED).astype(np.int8)

    def evaluate(self, runner: Runner, listing: Listing) -> Row:
        whole, targets = self.targets(listing)
        cure = "List them in a labels.csv, with a column of 0 and 1 under the name of each output."
        scored = HeldOut(runner, listing, whole, cure)
        truth, logits = scored.against(targets)
        known, right, said = ~np.isnan(truth), truth == 1, self.decisions(logits)
        hits, mentions = 2 * (said & right), (said & known).astype(np.int64) + right
        used = np.flatnonzero(mentions.any(0))
        areas = [_auroc(logits[own, label], right[own, label]) for label, own in enumerate(known.T)]
        found = [area for area in areas if area is not None]
        return {
            **with_interval("f1", ratio_estimate(hits.sum(1), mentions.sum(1))),
            "macro_f1": float((hits.sum(0)[used] / mentions.sum(0)[used]).mean()) if len(used) else None,
            "auroc": float(np.mean(found)) if found else None,
            **with_interval("accuracy", share_estimate(((said == right) | ~known).all(1))),
            **scored.facts(),
        }

    def targets(self, listing: Listing) -> tuple[Dataset, np.ndarray]:
        """A row per picture: 1 or 0 for each output, or NaN where the data does not say."""
        labels, notes = self.labels or (), list[str]()
        if labelling := listing.columns(labels):
            cells = (own or [""] * len(labels) for own in labelling.labels)
            targets = np.array([[YES_OR_NO.get(folded(cell), np.nan) for cell in own] for own in cells])
            filled = sum(bool(cell) for own in labelling.labels for cell in own or ())
            if unclear := filled - np.isfinite(targets).sum():
                notes.append(f"Cells left out as they are neither 0 nor 1: {unclear}.")
        else:
            labelling, targets = (self._yes_or_no if len(labels) == 1 else self._named)(listing, notes)
        rows = np.where(np.isnan(targets).all(1), UNLABELLED, np.arange(len(targets)))
        return listing.dataset(labelling, rows.tolist(), notes), targets

    def _yes_or_no(self, listing: Listing, notes: list[str]) -> tuple[Labelling, np.ndarray]:
        [label], known = self.labels or (), ClassNames(self.labels or ())

        def is_label(name: str) -> bool:
            return not name.isdecimal() and known.index(name) is not None

        labelling = listing.labelling(lambda name: name.casefold() in YES_OR_NO or is_label(name))
        names = sorted(set(filter(None, labelling.single())))
        if all(name.casefold() in YES_OR_NO for name in names):
            values = {name: YES_OR_NO[name.casefold()] for name in names}
        elif any(map(is_label, names)):
            values = {name: float(is_label(name)) for name in names}
            notes.append(f"Every label other than {label!r} is taken as a no.")
        else:
            values = {}
            notes.append(
                f"Any of {', '.join(map(repr, names[:3]))} could be the yes of the model's output {label!r}, so no "
                "labels are used. Give the yes that name, or use 1 and 0."
            )
        return labelling, np.array([[values.get(name or "", np.nan)] for name in labelling.firsts])

    def _named(self, listing: Listing, notes: list[str]) -> tuple[Labelling, np.ndarray]:
        known = ClassNames(self.labels or ())

        @cache
        def indices(cell: str) -> list[int] | None:
            for parts in [cell], *(re.split(separator, cell) for separator in SEPARATORS):
                if None not in (found := [known.index(part.strip()) for part in parts if part.strip()]):
                    return found  # type: ignore[return-value]
            return None

        labelling = listing.labelling(lambda cell: indices(cell) is not None)
        targets, unrecognised = np.full((len(labelling.labels), len(self.labels or ())), np.nan), list[str]()
        for row, own in zip(targets, labelling.labels, strict=True):
            if unknown := [cell for cell in own or () if indices(cell) is None]:
                unrecognised.append(unknown[0])
            elif own is not None:
                row[:] = 0
                row[[index for cell in own for index in indices(cell) or ()]] = 1
        if unrecognised:
            notes.append(
                f"Images unlabelled as the model has no label such as {unrecognised[0]!r}: {len(unrecognised)}."
            )
        return labelling, targets if labelling.mostly(lambda cell: indices(cell) is not None) else targets * np.nan

    def draft_head(self) -> "Head":
        from tersa.tasks.heads import LogitHead

        return LogitHead(len(self.labels or ()), multilabel=True)

    def budget(self, tolerance: Tolerance, outputs: np.ndarray, notes: list[str]) -> "FlipBudget":
        return FlipBudget(tolerance["max_drop"])


@dataclass(frozen=True)
class FlipBudget:
    max_drop: float  # decisions that flip, per hundred of the original's positives
    multilabel: ClassVar[bool] = True

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        """Returns the mean KL divergence, from flattened logits."""
        before, after = original.astype(np.float64) / 3, new.astype(np.float64) / 3
        divergence = np.logaddexp(0, after) - np.logaddexp(0, before) - sigmoid(before) * (after - before)
        return float(divergence.sum(1).mean())

    def conditions(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Condition]:
        """The ceiling is an ordinary image whose labels are all replaced by wrong ones. Those beyond it are counted."""
        flips = decision_losses(self.decisions(original), self.decisions(new), labels).sum(1)
        positives = _positives_by_image(original)
        ceiling = min(2 * math.ceil(positives.mean()), original.shape[1])
        worst, beyond = float(100 * ceiling / positives.mean()), 100.0 * (flips > ceiling)
        conditions = [Condition("flips", ratio_losses(100 * flips, positives), self.max_drop, worst)]
        if original.shape[1] > 2:  # or no image could go beyond
            conditions.append(Condition("many_flips", beyond, self.max_drop, worst=100, counted=True, secondary=True))
        return conditions

    def allowed_changes(self, original: np.ndarray) -> float:
        return float(self.max_drop / 100 * _positives_by_image(original).mean())

    def gaps(self, logits: np.ndarray, answering: np.ndarray) -> np.ndarray:
        return np.where(answering >= 0, logits, -logits).min(1)

    def decisions(self, logits: np.ndarray) -> np.ndarray:
        return (logits >= 0).astype(np.int8)

    def disputed(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return (self.decisions(original) != self.decisions(new)) & (labels == UNLABELLED)

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        direct, steady = (float(flips.mean()) for flips in _flips(original, new))
        return max((direct + 2 * steady) / 3, steady) / max(self.max_drop, EXACT * 100)

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        direct, steady = _flips(original, new)
        same = share_estimate(((original >= 0) == (new >= 0)).all(1))
        return {"flips": mean_estimate(direct), "expected_flips": mean_estimate(steady), "same_answer": same}

    def can_fail(self, original: np.ndarray) -> bool:
        return bool(_flips(original, np.where(original >= 0, -np.inf, np.inf))[0].mean() > self.max_drop)

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        direct, steady = _flips(original, new)
        return [int(index) for index in np.argsort(-steady) if direct[index]]


def _flips(original: np.ndarray, new: np.ndarray) -> list[np.ndarray]:
    """Per image, so that the mean is the flips per hundred positives: at 0.5, and as a mean over the thresholds."""
    both = np.stack([original, new]).astype(np.float64)
    at_half, smoothed = 1.0 * (both >= 0), np.interp(sigmoid(both), THRESHOLDS, (0, 1))
    return [
        100 * len(before) * abs(after - before).sum(1) / max(_rarer_side(before).sum(), 1)
        for before, after in (at_half, smoothed)
    ]


def _positives_by_image(logits: np.ndarray) -> np.ndarray:
    """One in all at least, so that flips have a rate."""
    counts = _rarer_side(logits >= 0).sum(1)
    return counts if counts.any() else np.full(len(counts), 1 / len(counts))


def _rarer_side(positives: np.ndarray) -> np.ndarray:
    """Which side of a single output is called yes is arbitrary, and the rarer one has more to lose."""
    return 1 - positives if positives.shape[1] == 1 and positives.mean() > 0.5 else positives


def _auroc(logits: np.ndarray, right: np.ndarray) -> float | None:
    if right.all() or not right.any():
        return None
    return float(scipy.stats.mannwhitneyu(logits[right], logits[~right]).statistic / right.sum() / (~right).sum())
