"""Outputs that are quantities. The budget is on the error, relative to their spread."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from tersa.certify.bounds import Condition, ratio_losses
from tersa.certify.budget import EXACT, Budget, Quality, Tolerance, is_known, labelled, truth_of
from tersa.certify.label_checks import LabelCheck, ValueCheck
from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.listing import Listing
from tersa.data.mask_files import with_masks
from tersa.data.numbers import column_of_numbers, number
from tersa.data.value_maps import read_value_map
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.measure.intervals import mean_estimate, with_interval
from tersa.models.any_spec import AnySpec
from tersa.models.picture import Picture, upright_size
from tersa.tasks.base import HeldOut, InferenceTask, Row, RowOptions
from tersa.tasks.maps import SAMPLED_VALUES, Grid, as_vectors, layout_of, pixel_map, sampled

if TYPE_CHECKING:
    from tersa.tasks.heads import Head

SHOWN = 3  # values in a caption
FEWEST_ALONG_A_SIDE = 8
NOTABLE = 0.25  # of the spread: an error from which an image is listed as changed
CEILING = 1.0  # of the spread: the largest error that the bound on R² speaks for


class Regression(InferenceTask):
    name = reported = "regression"
    meaning = "Each output is a quantity"
    most_images = 4000

    def __init__(self, spec: AnySpec, basis: str | None) -> None:
        self.has_names = len(spec.output_shape) == 1  # and otherwise it is a map, as of depth
        super().__init__(spec, basis)
        self.map = pixel_map(spec.output_shape, spec.preprocess.crop)
        self.channels = self.map.channels if self.map else spec.output_shape[-1]
        self.drafts = self.has_names or bool(self.map)
        self.reads_maps = bool(self.map) and self.channels == 1
        if self.map:
            side = max(math.isqrt(SAMPLED_VALUES // self.channels), FEWEST_ALONG_A_SIDE)
            self.grid, self.sampling = Grid(spec.preprocess, side), " on a grid"

    def scored(self, pixels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        if self.has_names:
            return outputs
        if self.map:
            maps = (np.moveaxis(self.map.planes(output), 0, 2) for output in outputs)
            return np.stack(list(map(self.grid.sample, maps, pixels)))
        layout = layout_of(outputs.shape[1:], numbers=True)
        return np.stack([sampled(image, as_vectors(x, layout)) for image, x in zip(pixels, outputs, strict=True)])

    def rows(self, output: np.ndarray, options: RowOptions, picture: Picture) -> list[Row]:
        return [
            {"label": None, "score": None} | ({"values": output.tolist()} if self.has_names else {"features": output})
        ]

    def answer(self, output: np.ndarray) -> Row:
        means = output.reshape(-1, output.shape[-1]).mean(0)
        return {"label": ", ".join(f"{value:.4g}" for value in means[:SHOWN]), "score": None}

    def unlabelled(self, images: int) -> np.ndarray:
        return np.full((images, *(self.grid.shape if self.map else ()), self.channels), np.nan, np.float32)

    @property
    def table_form(self) -> str:
        return "Give it a column of numbers under the name of each output." if self.has_names else ""

    def known_labels(self, listing: Listing) -> tuple[Dataset, np.ndarray]:
        names, notes = self.labels or (), list[str]()
        labelling = listing.columns(names) if names else None
        if labelling is None and len(names) != 1:
            absent = f"Labels: none, as no table has the columns {', '.join(names[:8])}."
            listed = listing.matched(None)
            return replace(listed, source=absent) if names else listed, self.unlabelled(len(listed))
        if labelling is None:
            labelling = listing.labelling(lambda cell: math.isfinite(number(cell)))
            labelling.single()
        columns = zip(*(own or [""] * len(names) for own in labelling.labels), strict=True)
        targets = np.stack(list(map(column_of_numbers, columns)), 1)
        known = np.isfinite(targets).all(1)
        if unclear := [own for own, fine in zip(labelling.labels, known, strict=True) if own and any(own) and not fine]:
            notes.append(f"Images unlabelled as {', '.join(unclear[0])!r} and the like are no numbers: {len(unclear)}.")
        listed = listing.dataset(labelling, np.where(known, np.arange(len(known)), UNLABELLED).tolist(), notes)
        return listed, np.where(known[:, None], targets, np.nan).astype(np.float32)

    def map_reader(self, listing: Listing, files: list[Path]) -> Callable[[Path, Picture], np.ndarray]:
        return partial(read_value_map, ignore=self.label_options.ignore)

    def label_check(
        self, original: np.ndarray, splits: np.ndarray, budget: Budget, where: str = "", cure: str = ""
    ) -> LabelCheck:
        return ValueCheck(original, splits, budget, self.labels or ["map"], where, cure)

    def draft_head(self) -> "Head":
        from tersa.tasks.heads import ValueHead

        return ValueHead(self.channels, self.map, self.grid.step if self.map else 1, self.spec.activation)

    def evaluate(self, runner: Runner, listing: Listing) -> Row:
        scored, errors = self._map_errors(runner, listing) if self.reads_maps else self._errors(runner, listing)
        if not (means := [(abs(one).mean(), (one**2).mean()) for one in errors if one.size]):
            raise TersaError(f"Every pixel of the maps in {listing.path} is ignored. Check --ignore.")
        absolute, squared = np.array(means).T
        return with_interval("mae", mean_estimate(absolute)) | {"rmse": math.sqrt(squared.mean())} | scored.facts()

    def _errors(self, runner: Runner, listing: Listing) -> tuple[HeldOut, Iterator[np.ndarray]]:
        if not self.has_names:
            raise TersaError("`eval` scores a map only if it has one value at each pixel. See `tersa predict -o`.")
        whole, targets = self.known_labels(listing)
        cure = f"List them in a labels.csv, with the columns {', '.join((self.labels or ())[:8])}."
        scored = HeldOut(runner, listing, whole, cure)
        return scored, (output.astype(np.float64) - targets[row] for row, output in scored)

    def _map_errors(self, runner: Runner, listing: Listing) -> tuple[HeldOut, Iterator[np.ndarray]]:
        """On a grid of pixels, whose start the output decides."""

        def errors(place: int, output: np.ndarray) -> np.ndarray:
            true = read(cast(Path, listing.pictures[place]), owners[place])
            extent = self.spec.preprocess.extent(upright_size(owners[place])[0])
            differences = self.scored(output[None], output[None])[0, ..., 0] - self.grid.sample(true, output, extent)
            return differences[is_known(differences)].astype(np.float64)

        cure = "Keep them in a folder `images`, and a map of the same name for each in a folder `labels`."
        scored = HeldOut(runner, listing, with_masks(listing, self.label_options.masks), cure)
        read = self.map_reader(listing, [])
        owners = dict(zip(scored.labelled.labels, scored.labelled.pictures, strict=True))
        return scored, starmap(errors, scored)

    def budget(self, tolerance: Tolerance, outputs: np.ndarray, notes: list[str]) -> "ErrorBudget":
        return ErrorBudget(tolerance["max_drop"])


@dataclass(frozen=True)
class ErrorBudget:
    """In points of R², for the worst output. For an image with no true value, the original's is taken as that."""

    max_drop: float

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(_squared_errors(original, new).mean())

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(100 * _worst(original, new).mean() / max(self.max_drop, EXACT))

    def conditions(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Condition]:
        """No sample rules out errors that are rare and without limit, so those beyond the ceiling are counted."""
        outputs = _drops(original, new, labels, self.max_drop)
        errors, deviations = _added_squares(original, new, labels)
        beyond = 100.0 * ((errors / deviations.mean(0)).max(1) > CEILING**2)
        return [
            max(outputs, key=lambda condition: condition.bound),
            Condition("large_errors", beyond, self.max_drop, worst=100, counted=True, secondary=True),
        ]

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        mean_errors = abs(new - original).reshape(len(new), -1).mean(1, dtype=np.float64)
        quality = {"r2_drop": mean_estimate(100 * _worst(original, new)), "mean_error": mean_estimate(mean_errors)}
        if (known := labelled(labels)).sum() > 1:
            original, new, labels = original[known], new[known], labels[known]
            drops, truth = _drops(original, new, labels, self.max_drop), truth_of(original, labels)
            worst = int(np.argmax([one.losses.mean() for one in drops]))
            quality["true_r2_drop"] = mean_estimate(drops[worst].losses)
            for name, outputs in ("original_true_r2", original), ("true_r2", new):
                errors, deviations = _squares(truth, outputs)
                quality[name] = mean_estimate(1 - ratio_losses(errors[:, worst], deviations[:, worst]))
        return quality

    def allowed_changes(self, original: np.ndarray) -> float:
        return self.max_drop / 100

    def decisions(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def can_fail(self, original: np.ndarray) -> bool:
        return True

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        errors = _squared_errors(original, new).max(1)
        return [int(index) for index in np.argsort(-errors) if errors[index] > NOTABLE**2]


def _squares(truth: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Per image and output: the squared error, and the squared deviation from the mean. A map's outputs are channels.

    The floor is for an output that does not vary, so that rounding passes.
    """
    true, found = (x.astype(np.float64).reshape(len(x), -1, x.shape[-1]) for x in (truth, outputs))
    known, centre = is_known(true), np.nanmean(true, (0, 1))
    errors, deviations = (np.where(known, x**2, 0).mean(1) for x in (found - true, true - centre))
    floor = 1e-6 * np.nanmean(true**2, (0, 1)) + 1e-30
    return errors, np.where(deviations.mean(0) < floor, floor, deviations)


def _added_squares(original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Likewise, with what the new model adds to the original's squared error."""
    truth = truth_of(original, labels) if labelled(labels).any() else original
    errors, deviations = _squares(truth, new)
    return errors - _squares(truth, original)[0], deviations


def _drops(original: np.ndarray, new: np.ndarray, labels: np.ndarray, limit: float) -> list[Condition]:
    errors, deviations = _added_squares(original, new, labels)
    pairs = zip(100 * errors.T, deviations.T, strict=True)
    return [Condition("r2_drop", ratio_losses(*pair), limit, 100 * CEILING**2) for pair in pairs]


def _squared_errors(original: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Per image and output, over that output's variance."""
    errors, deviations = _squares(original, new)
    return errors / deviations.mean(0)


def _worst(original: np.ndarray, new: np.ndarray) -> np.ndarray:
    errors = _squared_errors(original, new)
    return errors[:, errors.mean(0).argmax()]
