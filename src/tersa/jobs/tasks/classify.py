"""One class per image. The budget is on top-1 accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tersa.data.dataset import UNLABELLED
from tersa.data.listing import Listing
from tersa.errors import TersaError
from tersa.jobs.kinds.base import Runner
from tersa.jobs.tasks.base import EXACT, HeldOut, InferenceTask, Quality, Row, RowOptions, Tolerance
from tersa.measure import fidelity
from tersa.measure.intervals import Estimate, difference_estimate, mean_estimate, share_estimate, with_interval
from tersa.measure.risk import WORST_LOSS
from tersa.models.networks.spec import AnySpec
from tersa.models.picture import Picture

# For small errors in the logits, the expected drop tends to 50 points per nat of KL. Among many classes, and at the
# errors that a budget near one point allows, it is 25 to 30.
POINTS_PER_NAT = 30
UNCALIBRATED_MARGIN = 1.35  # most classifiers are less sure than they are right, so their own estimate runs low
STEADY_TEMPERATURE = 3.0  # flattens the logits, so that a few doubtful images do not decide a mean over 64
FEWEST_TO_CALIBRATE = 50
FLATTEST = 10.0  # points that the worst answers must cost; a trained classifier's cost 50 to 100
ESTIMATES = "calibrated_drop", "expected_drop"


class Classify(InferenceTask):
    name, reported = "classify", "classification"
    meaning = "The outputs are the logits of classes, of which each image has one"
    drafts = True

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
        return (scores := np.exp(output - output.max())) / scores.sum()

    def rows(self, output: np.ndarray, options: RowOptions, picture: Picture) -> list[Row]:
        return [self.ranked(output, options.top)]

    def counts(self, outputs: np.ndarray) -> np.ndarray:
        return class_counts(outputs)

    def evaluate(self, runner: Runner, listing: Listing) -> Row:
        cure = "Keep the images in one folder per class, or list them in a labels.csv."
        scored = HeldOut(runner, listing, listing.matched(self.labels), cure)
        ranks = np.array([np.argsort(-logits, kind="stable").tolist().index(label) for label, logits in scored])
        return with_interval("top1", share_estimate(ranks == 0)) | {"top5": float((ranks < 5).mean())} | scored.facts()

    def budget(self, tolerance: Tolerance, outputs: np.ndarray, labels: np.ndarray, notes: list[str]) -> "TopOneBudget":
        known, temperature = labels != UNLABELLED, 1.0
        if known.sum() >= FEWEST_TO_CALIBRATE:
            temperature = fidelity.fit_temperature(outputs[known], labels[known])
        if (worst := worst_drop(outputs / min(temperature, 1))) < FLATTEST:
            temperature = float(outputs.std(-1).mean()) / STEADY_TEMPERATURE
            notes.append(
                f"The model's probabilities are so even that the worst answers would count as a drop of {worst:.1f} "
                "points, so they were sharpened for the budget. If the outputs are not classes, pass --task."
            )
        return TopOneBudget(tolerance.max_drop, temperature)


def class_counts(logits: np.ndarray) -> np.ndarray:
    return np.bincount(logits.argmax(-1), minlength=logits.shape[1])


def worst_drop(logits: np.ndarray) -> float:
    return float(fidelity.expected_drop(logits, -logits).mean())


@dataclass(frozen=True)
class TopOneBudget:
    max_drop: float  # points
    temperature: float = 1.0
    multilabel: ClassVar[bool] = False

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(fidelity.kl_divergence(original / STEADY_TEMPERATURE, new / STEADY_TEMPERATURE).mean())

    def spent(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray | None = None) -> float:
        # Two estimates of one drop. The direct one rests on the few answers that changed, so the other counts double.
        original, new = original / self.temperature, new / self.temperature
        direct = fidelity.expected_drop(original, new).mean()
        from_kl = POINTS_PER_NAT * fidelity.kl_divergence(original, new).mean()
        drop = float((UNCALIBRATED_MARGIN if self.temperature == 1 else 1) * (direct + 2 * from_kl) / 3)
        if labels is not None and (measured := _on_labels(original, new, labels).get("measured_drop")):
            # If the labels show more than the estimate, they take its place, with a margin of one standard error.
            drop = max(drop, (measured.value + measured.high) / 2) if measured.low > direct else drop
        return drop / max(self.max_drop, EXACT)

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        quality = {
            "kl": mean_estimate(fidelity.kl_divergence(original, new)),
            "same_answer": share_estimate(original.argmax(-1) == new.argmax(-1)),
            "expected_drop": mean_estimate(fidelity.expected_drop(original, new)),
        }
        if self.temperature != 1:
            quality["calibrated_drop"] = mean_estimate(fidelity.expected_drop(original / self.temperature, new))
        return quality | _on_labels(original, new, labels)

    def deciding(self, quality: Quality) -> str:
        """The measured drop is noisy, so it decides only where its whole interval is above the estimates."""
        estimate = max(filter(quality.__contains__, ESTIMATES), key=lambda name: quality[name].value)
        contradicted = "measured_drop" in quality and quality["measured_drop"].low > quality[estimate].value
        return "measured_drop" if contradicted else estimate

    def holds(self, quality: Quality) -> bool:
        return quality[self.deciding(quality)].value <= self.max_drop + EXACT

    def broken(self, quality: Quality) -> bool:
        if self.deciding(quality) == "measured_drop":
            return not self.holds(quality)
        return any(quality[name].low > self.max_drop + EXACT for name in ESTIMATES if name in quality)

    def can_fail(self, original: np.ndarray) -> bool:
        return worst_drop(original / min(self.temperature, 1)) > self.max_drop

    def losses(self, original: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Each image's drop, in points: the expected or the calibrated one, whichever is more."""
        return np.maximum(*(fidelity.expected_drop(original / divisor, new) for divisor in (1, self.temperature)))

    def worst_loss(self, original: np.ndarray) -> float:
        return WORST_LOSS

    def doubts(self, logits: np.ndarray) -> np.ndarray:
        second, first = np.sort(logits, axis=1)[:, -2:].T
        return second - first

    def divergence(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(fidelity.kl_divergence(original, new).mean())

    def counts(self, logits: np.ndarray) -> np.ndarray:
        return class_counts(logits)

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        differs = original.argmax(-1) != new.argmax(-1)
        return [int(index) for index in np.argsort(-fidelity.expected_drop(original, new)) if differs[index]]


def _on_labels(original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> dict[str, Estimate]:
    if not (known := labels != UNLABELLED).any():
        return {}
    before, after = ((logits.argmax(-1) == labels)[known] for logits in (original, new))
    drop = difference_estimate(before, after).times(100)
    return {"original_top1": share_estimate(before), "top1": share_estimate(after), "measured_drop": drop}
