"""One vector per image. The budget is on how far it moves or, for those who ask, on the neighbours that it finds."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from tersa.certify.bounds import Condition
from tersa.certify.budget import EXACT, Quality, Tolerance
from tersa.certify.images import ImageSet, Reference
from tersa.data.listing import Listing
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.measure import fidelity
from tersa.measure.intervals import mean_estimate, median_estimate, quantile_estimate, share_estimate
from tersa.models.any_spec import AnySpec
from tersa.models.picture import Picture
from tersa.tasks.base import InferenceTask, Row, RowOptions
from tersa.tasks.maps import refuse_map
from tersa.tasks.neighbours import evaluate_neighbours

GALLERY = 384  # images at most among which neighbours are sought, so that more images do not harden the budget
FAR_SHARE = 0.05  # of the images, whose vectors may move beyond --max-distance
RECALL_BELOW_NEIGHBOURS = 0.1  # by default, so that one option loosens both
NOISY_IMAGES = 32


class Embedding(InferenceTask):
    name = reported = "embedding"
    meaning = "The outputs are one vector per image"
    has_names = False
    tolerances = {"max_distance": 0.01}, {"min_cosine": 0.97, "min_neighbours": 0.9, "min_recall": 0.8}

    def __init__(self, spec: AnySpec, basis: str | None) -> None:
        refuse_map(self.name, spec.output_shape)
        super().__init__(spec, basis)

    def rows(self, output: np.ndarray, options: RowOptions, picture: Picture) -> list[Row]:
        return [{"label": None, "score": None, "embedding": output.tolist()}]

    def change(self, before: np.ndarray, after: np.ndarray) -> Row:
        return {"cosine": float(fidelity.cosine(before, after))}

    def evaluate(self, runner: Runner, listing: Listing) -> Row:
        return evaluate_neighbours(runner, listing, lambda output: output)

    def findings(self, budget: "EmbeddingBudget", quality: Quality, original: np.ndarray) -> list[str]:
        median, slow, noise = (quality[name].value for name in ("median_distance", "p99_distance", "noise_distance"))
        gallery = len(original) // _galleries(len(original)) - 1
        notes = [
            f"Half of the vectors moved by a cosine distance of {median:.2g} at most, and 99% by {slow:.2g}. One grey "
            f"level of noise moves the original's by {noise:.2g}."
        ]
        if budget.max_distance is None:
            notes.append(
                "This budget does not limit how far one vector moves. Before you reuse a threshold for duplicates, or "
                f"an index that the original built, compare with those figures. In a gallery of {gallery}, new queries "
                f"find {quality['index_recall'].value:.1%} of the original's ten nearest, and in a larger one fewer."
            )
        return notes

    def noise_floor(self, images: ImageSet, reference: Reference) -> Quality:
        some, random = images[:NOISY_IMAGES], np.random.default_rng(0)
        noisy = [
            (one + random.standard_normal(one.shape)).round().clip(0, 255).astype(np.uint8) for one in some.pictures
        ]
        moved = _distances(some.original, reference(ImageSet.of(noisy, images.preprocess)))
        return {"noise_distance": median_estimate(moved)}

    def tolerance(self, named: Tolerance) -> Tolerance:
        if "min_neighbours" in named:
            named = {"min_recall": max(round(named["min_neighbours"] - RECALL_BELOW_NEIGHBOURS, 6), 0)} | named
        return super().tolerance(named)

    def budget(self, tolerance: Tolerance, outputs: np.ndarray, notes: list[str]) -> "EmbeddingBudget":
        if outputs.shape[1] == 1:
            raise TersaError(
                "The cosine of one number is only its sign, so that budget could hardly fail. Pass --task regression "
                "or --task multilabel."
            )
        return EmbeddingBudget(**tolerance)


@dataclass(frozen=True)
class EmbeddingBudget:
    """A limit of None does not apply."""

    min_cosine: float | None = None
    min_neighbours: float | None = None
    min_recall: float | None = None
    max_distance: float | None = None

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(_distances(original, new).mean())

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        shares = [float(one.losses.mean()) / max(one.limit, EXACT) for one in self._on_means(original, new)]
        if self.max_distance is not None:
            shares.append(float(np.quantile(_distances(original, new), 1 - FAR_SHARE)) / max(self.max_distance, EXACT))
        return max(shares)

    def conditions(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Condition]:
        conditions = self._on_means(original, new)
        if self.max_distance is not None:
            far, limit = 1.0 * (_distances(original, new) > self.max_distance), f"{self.max_distance:g}"
            conditions.append(
                Condition("within_distance", far, FAR_SHARE, 1, counted=True, complement=True, subject=limit)
            )
        return conditions

    def _on_means(self, original: np.ndarray, new: np.ndarray) -> list[Condition]:
        conditions, share = list[Condition](), partial(Condition, worst=1, complement=True)
        if self.min_cosine is not None:
            conditions.append(share("cosine", _distances(original, new), 1 - self.min_cosine))
        if self.min_neighbours is not None:
            conditions.append(
                share("neighbours", 1.0 - _agreement(original, new), 1 - self.min_neighbours, counted=True)
            )
        if self.min_recall is not None:
            conditions.append(
                share("recall", 1 - _by_gallery(fidelity.recall, original, new, new), 1 - self.min_recall)
            )
        return conditions

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        distances = _distances(original, new)
        return {
            "median_distance": median_estimate(distances),
            "p99_distance": quantile_estimate(distances, 0.99),
            "cosine": mean_estimate(1 - distances),
            "neighbours": share_estimate(_agreement(original, new)),
            "recall": mean_estimate(_by_gallery(fidelity.recall, original, new, new)),
            "index_recall": mean_estimate(_by_gallery(fidelity.recall, original, new, original)),
        }

    def can_fail(self, original: np.ndarray) -> bool:
        floors = self.min_cosine, self.min_neighbours, self.min_recall
        return any(floors) or (self.max_distance is not None and self.max_distance < 2)

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        """Those beyond the distance or, with no limit on that, those whose nearest left their five nearest."""
        distances = _distances(original, new)
        differs = ~_agreement(original, new) if self.max_distance is None else distances > self.max_distance
        return [int(index) for index in np.argsort(-distances) if differs[index]]


def _distances(original: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.maximum(1 - fidelity.cosine(original, new), 0)


def _agreement(original: np.ndarray, new: np.ndarray) -> np.ndarray:
    return _by_gallery(fidelity.neighbour_agreement, original, new)


def _galleries(images: int) -> int:
    return math.ceil(images / GALLERY)


def _by_gallery(figure: Callable[..., np.ndarray], *vectors: np.ndarray) -> np.ndarray:
    parts = (np.array_split(one, _galleries(len(one))) for one in vectors)
    return np.concatenate(list(map(figure, *parts)))
