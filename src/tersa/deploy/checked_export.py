"""The check that a float32 export agrees with PyTorch, at batch 1 and above."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from tersa.adapt.source import Original
from tersa.deploy.computation import Computation
from tersa.deploy.devices import as_run
from tersa.deploy.export_cascade import draft_computation
from tersa.errors import TersaError
from tersa.models.build import AnyModel
from tersa.models.cascade import Draft
from tersa.models.spec import Run

CHECKED_BATCH, CHECKED_DETECTIONS = 5, 10
EXPORT_TOLERANCE = 1e-3


def check_export(model: AnyModel | Original, exported: Run, pixels: np.ndarray) -> None:
    errors = _detection_errors if model.spec.detects else _errors
    _compare(exported, pixels, partial(errors, expected=as_run(model)(pixels)))


def check_draft_export(draft: Draft, pixels: np.ndarray, compile: Callable[[Computation], Run]) -> None:
    """Apart from its fallback, as the two in float32 would take gigabytes."""
    with torch.no_grad():
        logits, features = draft(x := torch.from_numpy(pixels))
        doubts = draft.doubts(x, logits, features).numpy()

    def errors(actual: np.ndarray) -> np.ndarray:
        own_logits, own_doubts, _ = np.split(actual, np.cumsum([logits.shape[1], doubts.shape[1]]), axis=1)
        return np.maximum(_errors(own_logits, logits.numpy()), (abs(own_doubts - doubts) / (1 + abs(doubts))).max(1))

    _compare(compile(draft_computation(draft, None, pixels.shape[1:])), pixels, errors)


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
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def _detection_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    # Detections of nearly equal score may swap places, so each of the best is held against the row nearest to it.
    gaps = np.abs(expected[:, :CHECKED_DETECTIONS, None] - actual[:, None]) / np.maximum(np.abs(actual[:, None]), 1)
    return gaps.max(3).min(2)
