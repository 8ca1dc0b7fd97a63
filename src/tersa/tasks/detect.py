"""Boxes around objects. The budget is on mAP50."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from tersa.certify.budget import Budget, Tolerance, labelled
from tersa.certify.classes import RECALL_BUDGET, Coverage
from tersa.certify.images import LabelReader
from tersa.certify.label_checks import BoxCheck, LabelCheck
from tersa.data.boxes.found import Found
from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.listing import Listing
from tersa.data.stream import Stream
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.measure.box_matches import WAVERING, class_counts, row_errors
from tersa.models.any_spec import AnySpec
from tersa.models.network_spec import DETECTIONS, LABEL
from tersa.models.picture import Picture, in_three_colours, upright_size
from tersa.progress import notice
from tersa.report.drawing import draw_found
from tersa.tasks.base import NOT_READ, ROUNDING, InferenceTask, Row, RowOptions
from tersa.tasks.box_budget import BoxBudget, BoxCoverage

if TYPE_CHECKING:
    from tersa.tasks.heads import Head

CORNERS = "xmin", "ymin", "xmax", "ymax"
TIPPED = 0.02  # the share of the boxes that rounding may add or remove
ROOM = 2  # times the images that a class needs, if it has no labels; with fewer, its condition would allow no change


class Detect(InferenceTask):
    name, reported = "detect", "detection"
    meaning = "The outputs are boxes around objects"
    resizes = drafts = True
    class_table = "class_aps"
    spec: Any
    labels: tuple[str, ...]

    def __init__(self, spec: AnySpec, basis: str | None) -> None:
        if not spec.detects:
            raise TersaError("This model gives no boxes, so --task detect does not apply.")
        super().__init__(spec, basis)
        if spec.preprocess.crops:
            raise TersaError("A crop would hide objects from a detector. Pass --resize H,W or --letterbox instead.")

    def rows(self, output: np.ndarray, options: RowOptions, picture: Picture) -> list[Row]:
        found, labels = self.found(output, options, upright_size(picture)[0]), self.spec.labels
        rows = [
            {"label": labels[label], "score": float(score), **dict(zip(CORNERS, box.round(2).tolist(), strict=True))}
            for label, score, box in zip(found.labels, found.scores, found.boxes, strict=True)
        ]
        if found.masks:
            rows = [row | {"mask": mask} for row, mask in zip(rows, found.masks, strict=True)]
        return rows or [dict.fromkeys(["label", "score", *CORNERS])]

    def draw(self, image: Image.Image, output: np.ndarray, options: RowOptions) -> None:
        draw_found(image, self.found(output, options, image.size), self.spec.labels)

    def found(self, output: np.ndarray, options: RowOptions, size: tuple[int, int]) -> Found:
        lowest = self.spec.min_score if options.min_score is None else options.min_score
        return Found.of(self._checked(output), self.spec.preprocess, size, lowest)

    def _checked(self, outputs: np.ndarray) -> np.ndarray:
        if (labels := outputs[..., LABEL]).min() < 0 or labels.max() >= len(self.labels):
            raise TersaError(
                f"The model's classes run from {labels.min():g} to {labels.max():g}, but {len(self.labels)} are named, "
                "from 0. Give --classes a line for each."
            )
        return outputs

    def scored(self, pixels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return self._checked(outputs)

    def same_up_to_rounding(self, before: np.ndarray, now: np.ndarray) -> bool:
        least = WAVERING * self.spec.min_score
        errors = np.concatenate([row_errors(before, now, least), row_errors(now, before, least)])
        return bool((errors <= ROUNDING).mean() >= 1 - TIPPED)

    def change(self, before: np.ndarray, after: np.ndarray) -> Row:
        compared = self._budget(0).compared(before[None], after[None])
        return {"lost": int(compared.lost.sum()), "added": int(compared.added.sum())}

    def shown(self, picture: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """The picture under each model's boxes."""
        panels = [Image.fromarray(in_three_colours(picture)) for _ in range(2)]
        whole = self.spec.preprocess.updated(resize=self.spec.preprocess.crop, letterbox=False, free_size=None)
        for panel, rows in zip(panels, (before, after), strict=True):
            draw_found(panel, Found.of(rows, whole, panel.size, self.spec.min_score), self.labels)
        return np.concatenate(list(map(np.asarray, panels)), 1)

    def mix(self, outputs: np.ndarray) -> np.ndarray:
        return class_counts(outputs, self.spec.min_score, len(self.labels)).astype(np.float64)

    def unlabelled(self, images: int) -> np.ndarray:
        return np.full((images, DETECTIONS, 6), np.nan, np.float32)

    def folder_labels(self, listing: Listing) -> tuple[Dataset, LabelReader]:
        from tersa.data.boxes.listing import BoxListing  # these are slow to import, and `predict` needs neither
        from tersa.data.boxes.truth import TrueBoxes

        if not (boxes := BoxListing(listing.path)):
            listed = replace(listing.matched(None), source="Labels: the folder has no boxes.")
            return listed, lambda rows, _: self.unlabelled(len(rows))
        truth = TrueBoxes(boxes, self.labels)
        if not self.label_options.folder_labels:
            truth.dataset = replace(truth.dataset, labels=[UNLABELLED] * len(truth.dataset), notes=[], source=NOT_READ)
        return truth.dataset, lambda rows, _: truth.rows(rows, self.spec.preprocess)

    def label_check(
        self, original: np.ndarray, splits: np.ndarray, budget: Budget, where: str = "", cure: str = ""
    ) -> LabelCheck:
        return BoxCheck(original, splits, budget, self.labels, where, cure, self.spec.min_score)

    def coverage(
        self, budget: Any, original: np.ndarray, labels: np.ndarray, calibrating: int | None = None
    ) -> Coverage:
        compared = budget.compared(original, original, labels)
        counts, ceilings = (compared.before.truths > 0).sum(0), np.zeros(len(self.labels))
        for index, drop in compared.classes.items():
            ceilings[index] = drop.worst * drop.present.mean() / 100 * (1 if compared.has_labels[index] else ROOM)
        limit, classes = RECALL_BUDGET * budget.max_drop, (list(compared.classes), ceilings, compared.has_labels)
        return BoxCoverage(self.labels, counts, len(original), limit, calibrating, *classes, budget)

    def draft_head(self) -> "Head":
        from tersa.tasks.box_head import BoxHead

        return BoxHead(len(self.labels), size=self.spec.preprocess.crop, min_score=self.spec.min_score)

    def budget(self, tolerance: Tolerance, outputs: np.ndarray, notes: list[str]) -> BoxBudget:
        return self._budget(tolerance["max_drop"])

    def _budget(self, max_drop: float) -> BoxBudget:
        return BoxBudget(max_drop, self.spec.min_score, len(self.labels))

    def findings(self, budget: Any, quality: Any, original: np.ndarray) -> list[str]:
        nothing = (
            f"No box of the original scores {self.spec.min_score:g} or more here. Check its options, or --min-score."
        )
        return [] if self.mix(original).any() else [nothing]

    def class_rows(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Row]:
        budget, known = self._budget(0), labelled(labels)
        true = budget.compared(original[known], new[known], labels[known]).classes if known.any() else {}
        rows: list[Row] = []
        for index, drop in budget.compared(original, new).classes.items():
            rows.append(
                {"label": self.labels[index], "images": int(drop.present.sum()), "ap": float(drop.after.mean())}
            )
            if known.any():
                before, after = (float(one.mean()) for one in true[index][:2]) if index in true else (None, None)
                rows[-1] |= {"original_true_ap": before, "true_ap": after}
        return sorted(rows, key=lambda row: row["ap"])

    def evaluate(self, runner: Runner, listing: Any) -> Row:
        from tersa.data.boxes.examples import read_held_out
        from tersa.data.boxes.listing import BoxListing
        from tersa.measure.detection import detection_figures

        listing = listing if isinstance(listing, BoxListing) else BoxListing(listing.path)
        classes, preprocess = self.spec.labels, runner.spec.preprocess
        split, scenes, notes, skipped, source = read_held_out(listing, classes, preprocess.pixel_range)
        notice(source)
        outputs = runner.outputs(Stream([scene.path for scene in scenes], preprocess, "Evaluating"))
        found = [Found.of(self._checked(rows), preprocess, scenes[position].size) for position, rows, _ in outputs]
        counts = {"images": len(scenes), "boxes": sum(len(scene.boxes) for scene in scenes), "skipped": len(skipped)}
        facts = {"split": split, **counts, "label_source": source, "notes": notes}
        return detection_figures(scenes, found, classes) | facts
