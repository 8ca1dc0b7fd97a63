"""One vector per image. The budget is on its direction, and on the nearest neighbours that it finds."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tersa.data.listing import Listing
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.measure import fidelity
from tersa.measure.certificate import Condition
from tersa.measure.intervals import mean_estimate, share_estimate
from tersa.models.any_spec import AnySpec
from tersa.models.picture import Picture
from tersa.tasks.base import EXACT, InferenceTask, Quality, Row, RowOptions, Tolerance
from tersa.tasks.maps import refuse_map
from tersa.tasks.neighbours import evaluate_neighbours

GALLERY = 384  # images at most among which neighbours are sought, so that more images do not harden the budget


class Embedding(InferenceTask):
    name = reported = "embedding"
    meaning = "The outputs are one vector per image"
    has_names = False
    limits = "min_cosine", "min_neighbours", "min_recall"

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
        found, images = quality["index_recall"], len(original)
        verdict = "still work against" if found.value >= budget.min_recall else "do NOT work well against"
        cure = "" if found.value >= budget.min_recall else " Build the index again with the new model."
        return [
            f"New queries {verdict} an index that the original built: they find {found.value:.1%} of its ten nearest, "
            f"in a gallery of {images // _galleries(images) - 1}. In a larger gallery they find fewer.{cure}"
        ]

    def budget(self, tolerance: Tolerance, outputs: np.ndarray, notes: list[str]) -> "EmbeddingBudget":
        if outputs.shape[1] == 1:
            raise TersaError(
                "The cosine of one number is only its sign, so that budget could hardly fail. Pass --task regression "
                "or --task multilabel."
            )
        if tolerance.max_drop != 1:
            notes.append(
                "This model gives embeddings, so --min-cosine, --min-neighbours and --min-recall set its budget, not "
                "--max-drop."
            )
        return EmbeddingBudget(tolerance.min_cosine, tolerance.min_neighbours, tolerance.min_recall)


@dataclass(frozen=True)
class EmbeddingBudget:
    min_cosine: float
    min_neighbours: float
    min_recall: float = 0.0

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(1 - fidelity.cosine(original, new).mean())

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        conditions = self.conditions(original, new, np.empty(0))
        return max(float(one.losses.mean()) / max(one.limit, EXACT) for one in conditions)

    def conditions(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Condition]:
        kept, recalled = _agreement(original, new), _by_gallery(fidelity.recall, original, new, new)
        return [
            Condition("cosine", 1 - fidelity.cosine(original, new), 1 - self.min_cosine, worst=1, complement=True),
            Condition("neighbours", 1.0 - kept, 1 - self.min_neighbours, worst=1, counted=True, complement=True),
            Condition("recall", 1 - recalled, 1 - self.min_recall, worst=1, complement=True),
        ]

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        return {
            "cosine": mean_estimate(fidelity.cosine(original, new)),
            "neighbours": share_estimate(_agreement(original, new)),
            "recall": mean_estimate(_by_gallery(fidelity.recall, original, new, new)),
            "index_recall": mean_estimate(_by_gallery(fidelity.recall, original, new, original)),
        }

    def can_fail(self, original: np.ndarray) -> bool:
        return max(self.min_cosine, self.min_neighbours, self.min_recall) > 0

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        agrees = _agreement(original, new)
        return [int(index) for index in np.argsort(fidelity.cosine(original, new)) if not agrees[index]]


def _agreement(original: np.ndarray, new: np.ndarray) -> np.ndarray:
    return _by_gallery(fidelity.neighbour_agreement, original, new)


def _galleries(images: int) -> int:
    return math.ceil(images / GALLERY)


def _by_gallery(figure: Callable[..., np.ndarray], *vectors: np.ndarray) -> np.ndarray:
    parts = (np.array_split(one, _galleries(len(one))) for one in vectors)
    return np.concatenate(list(map(figure, *parts)))
