"""The check that a float32 export agrees with PyTorch, at batch 1 and above."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tersa.adapt.source import Original
from tersa.errors import TersaError
from tersa.models.build import AnyModel
from tersa.models.devices import as_run
from tersa.models.draft import Draft, Observed
from tersa.models.spec import Run

CHECKED_BATCH, CHECKED_DETECTIONS = 5, 10
EXPORT_TOLERANCE = 1e-3
NEGLIGIBLE = 0.01  # of the largest output in a batch


def check_export(model: AnyModel | Original, exported: Run, pixels: np.ndarray) -> None:
    """Refuses an export whose outputs differ from the model's."""
    errors = _detection_errors if model.spec.detects else _errors
    _compare(exported, pixels, partial(errors, expected=as_run(model)(pixels)))


def check_draft_export(draft: Draft, exported: Run, pixels: np.ndarray) -> None:
    """Refuses a draft's export that differs from it. With its fallback, the check would take gigabytes."""

    def errors(rows: np.ndarray) -> np.ndarray:
        actual = Observed.of(rows, draft.raw_width)
        in_uncertainties = abs(actual.uncertainties - expected.uncertainties) / (1 + abs(expected.uncertainties))
        return np.maximum(_errors(actual.raw, expected.raw), in_uncertainties.max(1))

    expected = Observed.of(as_run(draft.observed)(pixels), draft.raw_width)
    _compare(exported, pixels, errors)


def export_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the relative error of the median image."""
    return float(np.median(_errors(actual, expected)))


def _compare(session: Run, pixels: np.ndarray, errors: Callable[[np.ndarray], np.ndarray]) -> None:
    for actual in session(pixels), np.concatenate([session(one[None]) for one in pixels]):
        # The median, since rounding can tip a near tie between two merges, or two boxes, in one image.
        if not (error := np.median(errors(actual))) <= EXPORT_TOLERANCE:
            raise TersaError(
                f"The export differs from PyTorch by {error:.1%}, so it was not shipped. "
                "Upgrade the runtime and onnxscript, or try another --reducer or backbone."
            )


def _errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    actual, expected = actual.reshape(len(actual), -1), expected.reshape(len(expected), -1)
    sizes = np.linalg.norm(expected, axis=1)
    floor = NEGLIGIBLE * (sizes.max() or 1)  # for an output of zeros
    return np.linalg.norm(actual - expected, axis=1) / np.maximum(sizes, floor)


def _detection_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    # Detections of nearly equal score may swap places, so each of the best is held against the row nearest to it.
    gaps = np.abs(expected[:, :CHECKED_DETECTIONS, None] - actual[:, None]) / np.maximum(np.abs(actual[:, None]), 1)
    return gaps.max(3).min(2)
