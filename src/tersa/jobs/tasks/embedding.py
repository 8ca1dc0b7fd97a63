"""One vector per image. The budget is on its direction, and on the nearest neighbours that it finds."""

from dataclasses import dataclass

import numpy as np

from tersa.data.listing import Listing
from tersa.errors import TersaError
from tersa.jobs.kinds.base import Runner
from tersa.jobs.tasks.base import EXACT, InferenceTask, Quality, Row, RowOptions, Tolerance
from tersa.jobs.tasks.maps import refuse_map
from tersa.jobs.tasks.neighbours import evaluate_neighbours
from tersa.measure import fidelity
from tersa.measure.intervals import mean_estimate, share_estimate
from tersa.models.networks.spec import AnySpec
from tersa.models.picture import Picture


class Embedding(InferenceTask):
    name = reported = "embedding"
    meaning = "The outputs are one vector per image"
    has_names = False

    def __init__(self, spec: AnySpec, basis: str | None) -> None:
        refuse_map(self.name, spec.output_shape)
        super().__init__(spec, basis)

    def rows(self, output: np.ndarray, options: RowOptions, picture: Picture) -> list[Row]:
        return [{"label": None, "score": None, "embedding": output.tolist()}]

    def change(self, before: np.ndarray, after: np.ndarray) -> Row:
        return {"cosine": float(fidelity.cosine(before, after))}

    def evaluate(self, runner: Runner, listing: Listing) -> Row:
        return evaluate_neighbours(runner, listing, lambda output: output)

    def findings(self, budget: "EmbeddingBudget", quality: Quality, images: int) -> list[str]:
        found = quality["index_recall"]
        verdict = "still work against" if found.value >= budget.min_recall else "do NOT work well against"
        cure = "" if found.value >= budget.min_recall else " Build the index again with the new model."
        return [
            f"New queries {verdict} an index that the original built: they find {found.value:.1%} of its ten nearest, "
            f"in a gallery of {images - 1}. In a larger gallery they find fewer.{cure}"
        ]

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

    def spent(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray | None = None) -> float:
        # The margin is the far end of the interval.
        figures = (
            fidelity.cosine(original, new),
            fidelity.neighbour_agreement(original, new),
            fidelity.recall(original, new, new),
        )
        lowest = (mean_estimate(values.astype(float)).low for values in figures)
        return max((1 - low) / max(1 - least, EXACT) for low, least in zip(lowest, self.least.values(), strict=True))

    @property
    def least(self) -> dict[str, float]:
        return {"cosine": self.min_cosine, "neighbours": self.min_neighbours, "recall": self.min_recall}

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        return {
            "cosine": mean_estimate(fidelity.cosine(original, new)),
            "neighbours": share_estimate(fidelity.neighbour_agreement(original, new)),
            "recall": mean_estimate(fidelity.recall(original, new, new)),
            "index_recall": mean_estimate(fidelity.recall(original, new, original)),
        }

    def deciding(self, quality: Quality) -> str:
        return "cosine"

    def can_fail(self, original: np.ndarray) -> bool:
        return max(self.least.values()) > 0

    def holds(self, quality: Quality) -> bool:
        return all(quality[name].value >= least - EXACT for name, least in self.least.items())

    def broken(self, quality: Quality) -> bool:
        return any(quality[name].high < least - EXACT for name, least in self.least.items())

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        agrees = fidelity.neighbour_agreement(original, new)
        return [int(index) for index in np.argsort(fidelity.cosine(original, new)) if not agrees[index]]
