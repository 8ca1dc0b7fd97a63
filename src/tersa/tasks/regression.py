"""Outputs that are quantities. The budget is on the error, relative to their spread."""

import math
from dataclasses import dataclass

import numpy as np

from tersa.certify.bounds import Condition, ratio_losses
from tersa.certify.budget import EXACT, Quality, Tolerance
from tersa.data.dataset import UNLABELLED
from tersa.data.listing import Listing
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.measure.intervals import mean_estimate, with_interval
from tersa.models.any_spec import AnySpec
from tersa.models.picture import Picture
from tersa.tasks.base import HeldOut, InferenceTask, Row, RowOptions
from tersa.tasks.maps import as_vectors, layout_of, sampled

SHOWN = 3  # values in a caption
NOTABLE = 0.25  # of the spread: an error from which an image is listed as changed
CEILING = 1.0  # of the spread: the largest error that the bound on R² speaks for


class Regression(InferenceTask):
    name = reported = "regression"
    meaning = "Each output is a quantity"
    most_images = 4000

    def __init__(self, spec: AnySpec, basis: str | None) -> None:
        self.has_names = len(spec.output_shape) == 1  # and otherwise it is a map, as of depth
        super().__init__(spec, basis)

    def scored(self, pixels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        if self.has_names:
            return outputs
        layout = layout_of(outputs.shape[1:], numbers=True)
        return np.stack([sampled(image, as_vectors(x, layout)) for image, x in zip(pixels, outputs, strict=True)])

    def rows(self, output: np.ndarray, options: RowOptions, picture: Picture) -> list[Row]:
        return [
            {"label": None, "score": None} | ({"values": output.tolist()} if self.has_names else {"features": output})
        ]

    def answer(self, output: np.ndarray) -> Row:
        return {"label": ", ".join(f"{value:.4g}" for value in np.atleast_2d(output).mean(0)[:SHOWN]), "score": None}

    def evaluate(self, runner: Runner, listing: Listing) -> Row:
        if not self.has_names:
            raise TersaError("This model gives a map, and `eval` reads no maps to score it by. See `tersa predict -o`.")
        names, cure = self.labels or (), "List them in a labels.csv, with a column under the name of each output."
        if (labelling := listing.columns(names)) is None:
            if len(names) > 1:
                raise TersaError(f"{listing.path} has no table with the columns {', '.join(names[:8])}. {cure}")
            labelling = listing.labelling(lambda cell: math.isfinite(_number(cell)))
            labelling.single()
        targets = np.array([list(map(_number, own or [""] * len(names))) for own in labelling.labels])
        known = np.isfinite(targets).all(1)
        unclear = [own for own, fine in zip(labelling.labels, known, strict=True) if own and not fine]
        notes = [
            f"Images unlabelled as {', '.join(own)!r} and the like are no numbers: {len(unclear)}."
            for own in unclear[:1]
        ]
        whole = listing.dataset(labelling, np.where(known, np.arange(len(known)), UNLABELLED).tolist(), notes)
        scored = HeldOut(runner, listing, whole, cure)
        truth, outputs = scored.against(targets)
        errors = abs(outputs - truth)
        rmse = float(np.sqrt((errors**2).mean()))
        return with_interval("mae", mean_estimate(errors.mean(1))) | {"rmse": rmse} | scored.facts()

    def budget(self, tolerance: Tolerance, outputs: np.ndarray, notes: list[str]) -> "ErrorBudget":
        return ErrorBudget(tolerance["max_drop"])


@dataclass(frozen=True)
class ErrorBudget:
    """In points of R² against the original, for the worst output. One point is an error of a tenth of the spread."""

    max_drop: float

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(_squared_errors(original, new).mean())

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(100 * _worst(original, new).mean() / max(self.max_drop, EXACT))

    def conditions(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Condition]:
        """No sample rules out errors that are rare and without limit, so those beyond the ceiling are counted."""
        errors, deviations = _squares(original, new)
        pairs = zip(100 * errors.T, deviations.T, strict=True)
        outputs = (Condition("r2_drop", ratio_losses(*pair), self.max_drop, 100 * CEILING**2) for pair in pairs)
        beyond = 100.0 * (_squared_errors(original, new).max(1) > CEILING**2)
        return [
            max(outputs, key=lambda condition: condition.bound),
            Condition("large_errors", beyond, self.max_drop, worst=100, counted=True, secondary=True),
        ]

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        drop = mean_estimate(100 * _worst(original, new))
        return {
            "r2_drop": drop,
            "mean_error": mean_estimate(abs(new - original).reshape(len(new), -1).mean(1, dtype=np.float64)),
        }

    def can_fail(self, original: np.ndarray) -> bool:
        return True

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        errors = _squared_errors(original, new).max(1)
        return [int(index) for index in np.argsort(-errors) if errors[index] > NOTABLE**2]


def _squares(original: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Per image and output: the squared error, and the squared deviation from the mean. A map's outputs are channels.

    The floor is for an output that does not vary, so that rounding passes.
    """
    before, after = (x.astype(np.float64).reshape(len(x), -1, x.shape[-1]) for x in (original, new))
    deviations, floor = ((before - before.mean((0, 1))) ** 2).mean(1), 1e-6 * (before**2).mean((0, 1)) + 1e-30
    return ((after - before) ** 2).mean(1), np.where(deviations.mean(0) < floor, floor, deviations)


def _squared_errors(original: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Per image and output, over that output's variance."""
    errors, deviations = _squares(original, new)
    return errors / deviations.mean(0)


def _worst(original: np.ndarray, new: np.ndarray) -> np.ndarray:
    errors = _squared_errors(original, new)
    return errors[:, errors.mean(0).argmax()]


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
