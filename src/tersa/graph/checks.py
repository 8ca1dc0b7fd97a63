"""The check that a float32 export agrees with PyTorch, at batch 1 and above."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tersa.adapt.source import Original
from tersa.errors import TersaError
from tersa.measure.box_matches import row_errors
from tersa.models.any_spec import AnySpec
from tersa.models.build import AnyModel
from tersa.models.devices import as_run
from tersa.models.draft import Draft, Observed
from tersa.models.spec import Run

CHECKED_BATCH = 5
EXPORT_TOLERANCE = 1e-3
NEGLIGIBLE = 0.01  # of the largest output in a batch


def check_export(model: AnyModel | Original, exported: Run, pixels: np.ndarray) -> None:
    """Refuses an export whose outputs differ from the model's."""
    _compare(exported, pixels, partial(_errors_of(model.spec), expected=as_run(model)(pixels)))


def gives_the_same(spec: AnySpec, actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether an export may stand in for the model."""
    errors = _errors_of(spec)(actual, expected)
    return bool((np.median(errors) if spec.detects else errors.max()) <= EXPORT_TOLERANCE)


def check_draft_export(draft: Draft, exported: Run, pixels: np.ndarray) -> None:
    """Refuses a draft's export that differs from it. With its fallback, the check would take gigabytes."""

    def errors(rows: np.ndarray) -> np.ndarray:
        actual = Observed.of(rows, draft.raw_width)
        in_uncertainties = abs(actual.uncertainties - expected.uncertainties) / (1 + abs(expected.uncertainties))
        in_raw = _errors_of(draft.spec.trunk)(*(one.raw.reshape(-1, *draft.raw_shape) for one in (actual, expected)))
        return np.maximum(np.median(in_raw.reshape(len(rows), -1), 1), in_uncertainties.max(1))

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


def _errors_of(spec: AnySpec) -> Callable[..., np.ndarray]:
    return row_errors if spec.detects else _errors
