"""One class per image. The budget is on top-1 accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tersa.certify.bounds import Condition
from tersa.certify.budget import EXACT, Quality, Tolerance, decision_losses
from tersa.data.dataset import UNLABELLED
from tersa.data.listing import Listing
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.measure import fidelity
from tersa.measure.intervals import difference_estimate, mean_estimate, share_estimate, with_interval
from tersa.models.any_spec import AnySpec
from tersa.models.outputs import probabilities, softmax
from tersa.models.picture import Picture
from tersa.tasks.base import HeldOut, InferenceTask, Row, RowOptions

if TYPE_CHECKING:
    from tersa.tasks.heads import Head

POINTS_PER_NAT = 40  # of KL: about what top-1 loses, at the errors that a budget near one point allows
STEADY_TEMPERATURE = 3.0  # flattens the logits, so that a few doubtful images do not decide a mean over 64
FLATTEST = 10.0  # points that the worst answers must cost by a model's own probabilities, for its KL to guide


class Classify(InferenceTask):
    name, reported = "classify", "classification"
    meaning = "The outputs are for classes, of which each image has one"
    drafts = decides = has_classes = True
    most_images = 4000

    def __init__(self, spec: AnySpec, basis: str | None) -> None:
        super().__init__(spec, basis)
        if spec.outputs == 1:
            raise TersaError(
                "With one output, top-1 is always that output, so no answer could be wrong and no budget could fail. "
                "Pass --task multilabel if it is a yes-or-no score, or --task regression if it is a quantity."
            )

    @property
    def classes(self) -> Sequence[str] | None:
        return self.labels

    def scores(self, output: np.ndarray) -> np.ndarray:
        return probabilities(output, self.spec.activation) if self.spec.activation else softmax(output)

    def rows(self, output: np.ndarray, options: RowOptions, picture: Picture) -> list[Row]:
        return [self.ranked(output, options.top)]

    def mix(self, outputs: np.ndarray) -> np.ndarray:
        return _chosen(outputs)

    def evaluate(self, runner: Runner, listing: Listing) -> Row:
        cure = "Keep the images in one folder per class, or list them in a labels.csv."
        scored = HeldOut(runner, listing, listing.matched(self.labels), cure)
        ranks = np.array([np.argsort(-logits, kind="stable").tolist().index(label) for label, logits in scored])
        return with_interval("top1", share_estimate(ranks == 0)) | {"top5": float((ranks < 5).mean())} | scored.facts()

    @property
    def table_form(self) -> str:
        return f"Put a class in its column `label`, such as {(self.labels or ())[0]!r}."

    def draft_head(self) -> "Head":
        from tersa.tasks.heads import LogitHead

        return LogitHead(len(self.labels or ()))

    def budget(self, tolerance: Tolerance, outputs: np.ndarray, notes: list[str]) -> "TopOneBudget":
        if fidelity.expected_drop(outputs, -outputs).mean() >= FLATTEST:
            return TopOneBudget(tolerance["max_drop"])
        notes.append("The model's probabilities are nearly even. If its outputs are not classes, pass --task.")
        return TopOneBudget(tolerance["max_drop"], float(outputs.std(-1).mean()) / STEADY_TEMPERATURE)


@dataclass(frozen=True)
class TopOneBudget:
    max_drop: float  # points
    temperature: float = 1.0  # for the search alone
    multilabel: ClassVar[bool] = False

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(fidelity.kl_divergence(original / STEADY_TEMPERATURE, new / STEADY_TEMPERATURE).mean())

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        divergence = fidelity.kl_divergence(original / self.temperature, new / self.temperature).mean()
        return float(POINTS_PER_NAT * divergence / max(self.max_drop, EXACT))

    def conditions(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Condition]:
        losses = decision_losses(self.decisions(original), self.decisions(new), labels)
        return [Condition("drop", 100.0 * losses, self.max_drop, worst=100, counted=True)]

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        before, after, known = original.argmax(-1), new.argmax(-1), labels != UNLABELLED
        quality = {
            "kl": mean_estimate(fidelity.kl_divergence(original, new)),
            "same_answer": share_estimate(before == after),
            "expected_drop": mean_estimate(fidelity.expected_drop(original, new)),
        }
        if known.any() and known[before != after].all():
            quality["measured_drop"] = difference_estimate(before == labels, after == labels).times(100)
        if known.mean() > 0.5:  # a review labels only hard images, which say nothing of top-1 itself
            quality["original_top1"] = share_estimate((before == labels)[known])
            quality["top1"] = share_estimate((after == labels)[known])
        return quality

    def can_fail(self, original: np.ndarray) -> bool:
        return self.max_drop < 100

    def allowed_changes(self, original: np.ndarray) -> float:
        return self.max_drop / 100

    def gaps(self, logits: np.ndarray, answering: np.ndarray) -> np.ndarray:
        answers = _chosen(answering)
        return logits[answers] - np.where(answers, -np.inf, logits).max(1)

    def decisions(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(-1)

    def disputed(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return (_chosen(original) != _chosen(new)) & (labels == UNLABELLED)[:, None]

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        differs = original.argmax(-1) != new.argmax(-1)
        return [int(index) for index in np.argsort(-fidelity.expected_drop(original, new)) if differs[index]]


def _chosen(logits: np.ndarray) -> np.ndarray:
    return np.arange(logits.shape[1]) == logits.argmax(-1)[:, None]
