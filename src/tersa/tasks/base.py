"""What a job may ask about a model's outputs. Nothing here imports torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast, get_args

import numpy as np
from PIL import Image

from tersa.adapt.imagenet import default_labels
from tersa.certify.budget import Budget, Quality, Tolerance
from tersa.certify.classes import Coverage, class_names
from tersa.certify.images import ImageSet, LabelReader, Reference
from tersa.certify.label_checks import ClassCheck, LabelCheck
from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.label_options import LabelOptions
from tersa.data.listing import Listing
from tersa.data.mask_files import find_masks, with_masks
from tersa.data.stream import Stream, reading_notes
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.models.any_spec import AnySpec
from tersa.models.outputs import TaskName
from tersa.models.picture import Picture, upright_size
from tersa.options import flag_of, refuse_options
from tersa.progress import notice, track
from tersa.report.drawing import draw_caption
from tersa.tasks.maps import Grid, refuse_map

if TYPE_CHECKING:
    from tersa.tasks.heads import Head

Row = dict[str, Any]

NOT_READ = "Labels: the folder's are not read."
ROUNDING = 2e-3  # relative, between two exports of one model


@dataclass(frozen=True)
class RowOptions:
    top: int = 1
    min_score: float | None = None


class InferenceTask:
    name: ClassVar[str]  # for --task
    reported: ClassVar[str]  # in reports
    meaning: ClassVar[str]
    has_names = True  # whether each output has one, and so a Grad-CAM
    has_classes: ClassVar[bool] = False  # whether its answers mean nothing without those names
    tolerances: ClassVar[tuple[Tolerance, ...]] = ({"max_drop": 1.0},)  # its budgets, the default first
    most_images = 1000  # that are drawn; a loss that is rare and large needs more to bound it
    resizes = False  # whether its model may work on a smaller picture, inside its file
    gives_masks = False  # whether its rows have a `mask` for --masks, and `eval` reads true ones
    reads_maps = False  # whether its labels are pictures beside the images
    drafts = False  # whether its budget is a LabelledBudget, and it has a draft's head
    decides = False  # whether that is a DecisionBudget
    class_table = "class_ious"  # the key of `class_rows` in a report
    sampling = ""  # tells the work that `scored` kept in one form from that in another
    label_options = LabelOptions()
    grid: Grid  # on which a map is scored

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

    def read_labels_as(self, options: LabelOptions) -> None:
        if not self.reads_maps:
            refuse_options("it is for true masks or maps", **options.of_maps)
        self.label_options = options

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

    def noise_floor(self, images: ImageSet, reference: Reference) -> Quality:
        """Figures on how far the original's own outputs move for next to no reason, to compare the others with."""
        return {}

    def class_rows(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Row]:
        """Returns each class's figures for the report, if the outputs are masks or boxes."""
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

    def mix(self, outputs: np.ndarray) -> np.ndarray:
        """Returns figures for each image, whose means show the mix of answers."""
        return outputs.reshape(len(outputs), -1, outputs.shape[-1]).mean(1)

    def unlabelled(self, images: int) -> np.ndarray:
        return np.full(images, UNLABELLED)

    def known_labels(self, listing: Listing) -> tuple[Dataset, np.ndarray]:
        """The images, and those of their labels that the budget can use."""
        listed = listing.matched(self.classes)
        return listed, np.array(listed.labels, np.int64)

    def folder_labels(self, listing: Listing) -> tuple[Dataset, LabelReader]:
        """The same for a folder. Only the labels of the images that are drawn need to be read."""
        if self.drafts and not self.label_options.folder_labels:
            listed = find_masks(listing)[0] if self.reads_maps else listing.matched(None)
            return replace(listed, source=NOT_READ), lambda rows, _: self.unlabelled(len(rows))
        if self.reads_maps:
            listed = with_masks(listing, self.label_options.masks)
            return listed, lambda rows, images: self._sampled_maps(listing, listed.subset(rows), images)
        listed, labels = self.known_labels(listing)
        return listed, lambda rows, _: labels[rows]

    def map_reader(self, listing: Listing, files: list[Path]) -> Callable[[Path, Picture], np.ndarray]:
        """It reads the true map in one of these files for its image, with NaN where that is left out."""
        raise NotImplementedError

    def _sampled_maps(self, listing: Listing, drawn: Dataset, images: ImageSet) -> np.ndarray:
        """At the pixels on which the images' outputs are scored."""
        labels, places = self.unlabelled(len(images)), enumerate(drawn.labels)
        files = {row: cast(Path, listing.pictures[place]) for row, place in places if place != UNLABELLED}
        read = self.map_reader(listing, list(files.values()))
        for row in track(list(files), "Reading the true maps"):
            picture = drawn.pictures[row]
            extent = self.spec.preprocess.extent(upright_size(picture)[0])
            sampled = self.grid.sample(read(files[row], picture), images[[row]].pixels()[0], extent)
            labels[row] = sampled.reshape(labels.shape[1:])
        return labels

    @property
    def table_form(self) -> str:
        """Says how to write a table for --labels. It is empty if the task takes none."""
        return ""

    def label_check(
        self, original: np.ndarray, splits: np.ndarray, budget: Budget, where: str = "", cure: str = ""
    ) -> LabelCheck:
        return ClassCheck(original, splits, budget, class_names(self.labels or ()), where, cure)

    def coverage(
        self, budget: Budget, original: np.ndarray, labels: np.ndarray, calibrating: int | None = None
    ) -> Coverage:
        """Counts the images of each class."""
        return Coverage.of(self.labels or (), budget, original, labels, calibrating)

    def draft_head(self) -> "Head":
        raise NotImplementedError

    def evaluate(self, runner: Runner, listing: Any) -> Row:
        raise NotImplementedError

    def tolerance(self, named: Tolerance) -> Tolerance:
        """Completes each budget of which the user named a limit, or else gives the default. It refuses other limits."""
        if others := [name for name in named if not any(name in one for one in self.tolerances)]:
            own = " or ".join(flag_of(next(iter(one))) for one in self.tolerances)
            raise TersaError(f"The budget of the task {self.name} has no {flag_of(others[0])}. Use {own}.")
        chosen = [one for one in self.tolerances if one.keys() & named.keys()] or self.tolerances[:1]
        return {name: named.get(name, default) for one in chosen for name, default in one.items()}

    def budget(self, tolerance: Tolerance, outputs: np.ndarray, notes: list[str]) -> Budget:
        """Makes the budget, from the original's outputs on the search's images."""
        raise NotImplementedError

    def ranked(self, output: np.ndarray, top: int) -> Row:
        row, scores = Row(), self.scores(output)
        for rank, index in enumerate(np.argsort(-output, kind="stable")[:top] if top > 1 else [output.argmax()], 1):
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
