"""Matches detections with true boxes as COCO does at an IoU of 0.5, and says how each image moves a class's AP.

Both are rows of a box, a score and a class. In the truth, the score says what a row is: an object from the threshold
up, neither right nor wrong from WAVERING times that, and a region of many objects if it is CROWD.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tersa.models.network_spec import BOX, CROWD, LABEL, SCORE

MATCHING_IOU, WAVERING = 0.5, 0.5
HIT, FALSE, IGNORED = 1, 0, -1
CHECKED_ROWS = 10  # of each image, however low their scores


def areas(rows: np.ndarray) -> np.ndarray:
    """Of rows or of boxes."""
    return (rows[..., 2] - rows[..., 0]).clip(0) * (rows[..., 3] - rows[..., 1]).clip(0)


def overlaps(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The IoU of each pair. With a crowd, it is the share of the found box that lies inside."""
    corners = np.maximum(found[:, None, :2], truth[:, :2]), np.minimum(found[:, None, 2:4], truth[:, 2:4])
    shared, own = areas(np.concatenate(corners, 2)), areas(found)[:, None]
    return shared / np.where(truth[:, SCORE] == CROWD, own, own + areas(truth) - shared).clip(1e-9)


def scoring(rows: np.ndarray, least: float) -> np.ndarray:
    """The rows that have an area, and a score from this one up."""
    return rows[_is_scoring(rows, least)]


def _is_scoring(rows: np.ndarray, least: float) -> np.ndarray:
    return (rows[..., SCORE] >= least) & (rows[..., SCORE] > 0) & (areas(rows) > 0)


def outcomes(truth: np.ndarray, found: np.ndarray, threshold: float) -> np.ndarray:
    """HIT, FALSE or IGNORED, for each of one image's detections. They must be in order, the best first."""
    truth = np.concatenate([scoring(truth, WAVERING * threshold), truth[truth[:, SCORE] == CROWD]])
    ious, is_object = overlaps(found, truth), truth[:, SCORE] >= threshold
    fits = (ious + is_object) * (ious >= MATCHING_IOU) * (found[:, None, LABEL] == truth[:, LABEL])
    result = np.full(len(found), FALSE)
    for row in np.flatnonzero(fits.any(1)):
        if fits[row, best := fits[row].argmax()]:
            result[row] = HIT if is_object[best] else IGNORED
            fits[:, best] *= truth[best, SCORE] == CROWD
    return result


def class_counts(rows: np.ndarray, least: float, classes: int) -> np.ndarray:
    """(images, classes): the boxes that have a score from this one up."""
    counts, (images, places) = np.zeros((len(rows), classes), np.intp), _is_scoring(rows, least).nonzero()
    np.add.at(counts, (images, rows[images, places, LABEL].astype(np.intp)), 1)
    return counts


class Precision(NamedTuple):
    """One class's average precision. The arrays have a value for each image."""

    value: float
    shares: np.ndarray  # of the value, that its hits add
    influences: np.ndarray  # the derivative of the value by its weight


@dataclass(frozen=True)
class Matches:
    """The detections of many images that are not ignored, the best first."""

    images: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    hits: np.ndarray
    truths: np.ndarray  # (images, classes)

    @classmethod
    def of(cls, truth: np.ndarray, found: np.ndarray, threshold: float, classes: int) -> Self:
        tables = []
        for image, (true, rows) in enumerate(zip(truth, found, strict=True)):
            rows = scoring(rows, 0)
            rows = rows[np.argsort(-rows[:, SCORE], kind="stable")]
            columns = np.full(len(rows), image), rows[:, LABEL], rows[:, SCORE], outcomes(true, rows, threshold)
            tables.append(np.stack(columns, 1))
        table = np.concatenate(tables)
        table = table[table[:, 3] != IGNORED]
        images, labels, scores, results = table[np.argsort(-table[:, 2], kind="stable")].T
        counts = class_counts(truth, threshold, classes)
        return cls(images.astype(np.intp), labels.astype(np.intp), scores, results == HIT, counts)

    def counts(self, chosen: np.ndarray) -> np.ndarray:
        """(images, classes), of the chosen detections."""
        counts = np.zeros_like(self.truths)
        np.add.at(counts, (self.images[chosen], self.labels[chosen]), 1)
        return counts

    def precision(self, label: int) -> Precision:
        """The area under the interpolated curve. The class must have a true box."""

        def from_here_on(values: np.ndarray) -> np.ndarray:
            return np.bincount(peak_of_hit, values, len(hits))[::-1].cumsum()[::-1]

        truths, own = self.truths[:, label], self.labels == label
        hits, images = self.hits[own], self.images[own]
        ranks = np.arange(1, len(hits) + 1)
        precisions = hits.cumsum() / ranks
        peaks = np.flatnonzero(precisions == np.maximum.accumulate(precisions[::-1])[::-1])
        peak_of_hit = peaks[np.searchsorted(peaks, np.flatnonzero(hits))]
        shares = np.bincount(images[hits], precisions[peak_of_hit], len(truths)) / truths.sum()
        # Each detection also moves the precision at every peak after it.
        moves = hits * from_here_on(1 / ranks[peak_of_hit]) - from_here_on((precisions / ranks)[peak_of_hit])
        influences = shares + (np.bincount(images, moves, len(truths)) - shares.sum() * truths) / truths.sum()
        return Precision(float(shares.sum()), shares, influences)


def row_errors(actual: np.ndarray, expected: np.ndarray, least: float = np.inf) -> np.ndarray:
    """How far each image's best rows are from the nearest of another run's, as rows of like score may swap places.

    A corner's error is a share of its box's longer side. Rows with a score from `least` up are among the best.
    """
    errors = []
    for rows, others in zip(expected, actual, strict=True):
        best = rows[: max(CHECKED_ROWS, int((rows[:, SCORE] >= least).sum()))]
        units = np.ones_like(best)
        units[:, BOX] = (best[:, 2:4] - best[:, :2]).max(1, keepdims=True).clip(1)
        errors.append((abs(best[:, None] - others) / units[:, None]).max(2).min(1))
    return np.concatenate(errors)
