"""One vector per image. The budget is on its direction, and on the nearest neighbours that it finds."""

from dataclasses import dataclass

import numpy as np

from tersa.data.listing import Listing
from tersa.errors import TersaError
from tersa.jobs.kinds.base import Runner
from tersa.jobs.tasks.base import EXACT, InferenceTask, Quality, Row, RowOptions, Tolerance
from tersa.measure import fidelity
from tersa.measure.intervals import mean_estimate, share_estimate
from tersa.models.picture import Picture


class Embedding(InferenceTask):
    name = reported = "embedding"
    meaning = "The outputs are one vector per image"
    has_names = False

    def rows(self, output: np.ndarray, options: RowOptions, picture: Picture) -> list[Row]:
        return [{"label": None, "score": None, "embedding": output.tolist()}]

    def change(self, before: np.ndarray, after: np.ndarray) -> Row:
        return {"cosine": float(fidelity.cosine(before, after))}

    def evaluate(self, runner: Runner, listing: Listing) -> Row:
        raise TersaError(
            "This model gives embeddings, not classes, so it has no top-1. Use `tersa predict` for its vectors."
        )

    def budget(
        self, tolerance: Tolerance, outputs: np.ndarray, labels: np.ndarray, notes: list[str]
    ) -> "EmbeddingBudget":
        if outputs.shape[1] == 1:
            raise TersaError(
                "The cosine of one number is only its sign, so that budget could hardly fail. Pass --task regression "
                "or --task multilabel."
            )
        if tolerance.max_drop != 1:
            notes.append(
                "This model gives embeddings, so --min-cosine and --min-neighbours set its budget, not --max-drop."
            )
        return EmbeddingBudget(tolerance.min_cosine, tolerance.min_neighbours)


@dataclass(frozen=True)
class EmbeddingBudget:
    min_cosine: float
    min_neighbours: float

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(1 - fidelity.cosine(original, new).mean())

    def spent(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray | None = None) -> float:
        # The margin is the far end of the interval.
        cosine = mean_estimate(fidelity.cosine(original, new)).low
        neighbours = mean_estimate(fidelity.neighbour_agreement(original, new).astype(float)).low
        return max(
            (1 - cosine) / max(1 - self.min_cosine, EXACT), (1 - neighbours) / max(1 - self.min_neighbours, EXACT)
        )

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        return {
            "cosine": mean_estimate(fidelity.cosine(original, new)),
            "neighbours": share_estimate(fidelity.neighbour_agreement(original, new)),
        }

    def deciding(self, quality: Quality) -> str:
        return "cosine"

    def can_fail(self, original: np.ndarray) -> bool:
        return self.min_cosine > 0 or self.min_neighbours > 0

    def holds(self, quality: Quality) -> bool:
        return quality["cosine"].value >= self.min_cosine - EXACT and quality["neighbours"].value >= self.min_neighbours

    def broken(self, quality: Quality) -> bool:
        return quality["cosine"].high < self.min_cosine - EXACT or quality["neighbours"].high < self.min_neighbours

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        agrees = fidelity.neighbour_agreement(original, new)
        return [int(index) for index in np.argsort(fidelity.cosine(original, new)) if not agrees[index]]
