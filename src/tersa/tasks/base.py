"""What a job may ask about a model's outputs. Nothing here imports torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, get_args, runtime_checkable

import numpy as np
from PIL import Image

from tersa.adapt.imagenet import default_labels
from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.listing import Listing
from tersa.data.stream import Stream, reading_notes
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.measure.certificate import Condition
from tersa.measure.intervals import Estimate
from tersa.models.any_spec import AnySpec
from tersa.models.outputs import TaskName
from tersa.models.picture import Picture
from tersa.progress import notice
from tersa.report.drawing import draw_caption
from tersa.tasks.maps import refuse_map

Row = dict[str, Any]
Quality = dict[str, Estimate]

EXACT = 1e-4  # stands in for a budget of zero, as a divisor
ROUNDING = 2e-3  # relative, between two exports of one model


@dataclass(frozen=True)
class Tolerance:
    """The user's options, from which a task makes its budget."""

    max_drop: float
    min_cosine: float
    min_neighbours: float
    min_recall: float = 0.0


@dataclass(frozen=True)
class RowOptions:
    top: int = 1
    min_score: float | None = None


class Budget(Protocol):
    """How much a faster model may differ from the original. Arrays have a row per image."""

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        """A figure steady enough to compare two candidates on a few images."""

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        """About what share of the budget is used. It guides the search, and never decides."""

    def conditions(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Condition]:
        """What the certificate must show."""

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        """Other figures to report."""

    def can_fail(self, original: np.ndarray) -> bool:
        """Whether any outputs at all would break it."""

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        """The images whose answer changed, worst first."""


@runtime_checkable
class DecisionBudget(Budget, Protocol):
    """On decisions, of which a model can be more or less sure. So a stage can answer the images that it is sure of."""

    @property
    def multilabel(self) -> bool: ...

    def allowed_changes(self, original: np.ndarray) -> float:
        """The share of the images whose answer may change."""

    def gaps(self, logits: np.ndarray, answering: np.ndarray) -> np.ndarray:
        """Returns by how much these logits back another model's answers. It is negative where they differ."""

    def decisions(self, logits: np.ndarray) -> np.ndarray:
        """Returns the decisions, in the form of labels."""

    def disputed(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Marks each image and output on which the models differ, with no label to say which is right."""


def decision_losses(before: np.ndarray, after: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A changed decision counts as lost, until a label says otherwise."""
    return np.where(labels == UNLABELLED, before != after, (before == labels) * 1 - (after == labels))


class InferenceTask:
    name: ClassVar[str]  # for --task
    reported: ClassVar[str]  # in reports
    meaning: ClassVar[str]
    has_names = True  # whether each output has one, and so a Grad-CAM
    has_classes: ClassVar[bool] = False  # whether its answers mean nothing without those names
    limits: ClassVar[tuple[str, ...]] = ("max_drop",)  # the fields of `Tolerance` that its budget reads
    resizes = False  # whether its model may work on a smaller picture, inside its file
    gives_masks = False  # whether its rows have a `mask` for --masks, and `eval` reads true ones
    drafts = False  # whether its budget is a DecisionBudget

    def __init__(self, spec: AnySpec, basis: str | None) -> None:
        """`basis` says who stated the task. It is None if Tersa assumed it."""
        self.spec, self.basis = spec, basis
        if self.has_names and not spec.detects:
            refuse_map(self.name, spec.output_shape)
        if self.has_names and not spec.outputs:
            raise TersaError(f"This model has no head, so --task {self.name} does not apply. It gives embeddings.")
        self.labels = (spec.labels or default_labels(spec.outputs or 0)) if self.has_names else None

    @property
    def classes(self) -> Sequence[str] | None:
        """The classes, if each image has just one."""
        return None

    @property
    def introduction(self) -> str:
        if self.basis is not None:
            return f"Task: {self.name}{self.basis}. {self.meaning}."
        others = ", ".join(name for name in get_args(TaskName) if name != self.name)
        return (
            f"Task: {self.name} is assumed, as the model states none. {self.meaning}. "
            f"If that is wrong, pass --task with one of: {others}."
        )

    def scores(self, output: np.ndarray) -> np.ndarray:
        """What each output says of an image."""
        return output

    def scored(self, pixels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """What the budget sees of a batch's outputs."""
        return outputs

    def same_up_to_rounding(self, before: np.ndarray, now: np.ndarray) -> bool:
        """Whether two runs could be of one model. Both are as `scored` gives them."""
        return bool(np.linalg.norm(now - before) <= ROUNDING * np.linalg.norm(before))

    def panels(self, output: np.ndarray) -> dict[str, np.ndarray]:
        """Draws the output itself for `explain`, as uint8 pictures by title."""
        return {}

    def findings(self, budget: Any, quality: Quality, original: np.ndarray) -> list[str]:
        """Returns notes for the report, from the calibration set."""
        return []

    def class_rows(self, original: np.ndarray, new: np.ndarray) -> list[Row]:
        """Returns the IoU of each class for the report, if the outputs are masks."""
        return []

    def rows(self, output: np.ndarray, options: RowOptions, picture: Picture) -> list[Row]:
        raise NotImplementedError

    def draw(self, image: Image.Image, output: np.ndarray, options: RowOptions) -> None:
        answer = self.answer(output)
        draw_caption(image, answer["label"], answer["score"], int(output.argmax()))

    def answer(self, output: np.ndarray) -> Row:
        """A `label` and a `score`, for a caption."""
        return {"label": (self.labels or ())[output.argmax()], "score": float(self.scores(output).max())}

    def change(self, before: np.ndarray, after: np.ndarray) -> Row:
        return {"before": self.answer(before), "after": self.answer(after)}

    def shown(self, picture: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """How a report shows an image whose answer changed."""
        return picture

    def counts(self, outputs: np.ndarray) -> np.ndarray:
        """Counts the images that have each label. It is empty if the outputs are no labels."""
        return np.zeros(0, np.int64)

    def mix(self, outputs: np.ndarray) -> np.ndarray:
        """Returns figures for each image, whose means show the mix of answers."""
        return outputs.reshape(len(outputs), -1, outputs.shape[-1]).mean(1)

    def unlabelled(self, images: int) -> np.ndarray:
        return np.full(images, UNLABELLED)

    def known_labels(self, listing: Listing) -> tuple[Dataset, np.ndarray]:
        """The images, and those of their labels that the budget can use."""
        listed = listing.matched(self.classes)
        return listed, np.array(listed.labels, np.int64)

    def evaluate(self, runner: Runner, listing: Any) -> Row:
        raise NotImplementedError

    def budget(self, tolerance: Tolerance, outputs: np.ndarray, notes: list[str]) -> Budget:
        """Makes the budget, from the original's outputs on the search's images."""
        raise NotImplementedError

    def ranked(self, output: np.ndarray, top: int) -> Row:
        row, scores = Row(), self.scores(output)
        for rank, index in enumerate(np.argsort(-output, kind="stable")[:top], 1):
            suffix = f"_{rank}" if rank > 1 else ""
            row[f"label{suffix}"], row[f"score{suffix}"] = (self.labels or ())[index], float(scores[index])
        return row


class HeldOut:
    """The labelled images that `eval` scores. Iterating gives each one's label and output."""

    def __init__(self, runner: Runner, listing: Listing, whole: Dataset, cure: str) -> None:
        if (found := whole.held_out()) is None:
            raise TersaError(" ".join([*whole.notes, f"{listing.path} has no labels for this model.", cure]))
        notice(whole.source)
        (self.name, self.split), self.runner = found, runner
        self.labelled = self.split.labelled()
        self.stream = Stream(self.labelled.pictures, runner.spec.preprocess, "Evaluating")

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        return ((self.labelled.labels[position], output) for position, output, _ in self.runner.outputs(self.stream))

    def against(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows of `targets` that the labels point to, and the outputs."""
        rows, outputs = zip(*self, strict=True)
        return targets[list(rows)], np.stack(outputs)

    def facts(self) -> Row:
        """Says what was scored, once that is done."""
        return {
            "split": self.name,
            "images": len(self.labelled) - len(self.stream.skipped),
            "unlabelled": len(self.split) - len(self.labelled),
            "skipped": len(self.stream.skipped),
            "label_source": self.split.source,
            "notes": self.split.notes + reading_notes([], self.stream.warnings),
        }
