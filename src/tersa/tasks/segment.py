"""A class for each pixel. The budget is on the mean IoU."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from PIL import Image

from tersa.certify.budget import Budget, Quality, Tolerance, labelled, truth_of
from tersa.certify.classes import RECALL_BUDGET, Coverage
from tersa.certify.label_checks import LabelCheck, MaskCheck
from tersa.data.listing import Listing
from tersa.data.mask_files import with_masks
from tersa.data.masks import IGNORED, Masks
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.measure.intervals import with_interval
from tersa.measure.overlap import Overlap
from tersa.models.any_spec import AnySpec
from tersa.models.picture import Picture, in_three_colours, upright_size
from tersa.report.drawing import class_colours, draw_classes, mask_changes
from tersa.tasks.base import HeldOut, InferenceTask, Row, RowOptions
from tersa.tasks.maps import Grid, class_map, pixel_map
from tersa.tasks.mask_budget import MaskBudget, MaskCoverage, image_iou, misplacing, overlap_of

if TYPE_CHECKING:
    from tersa.tasks.heads import Head

SAMPLED_SIDE = 128  # of the grid of each image's pixels that the budget sees
MAX_CLASSES = 2048  # float16 holds whole numbers up to here, and also the NaN of a broken output
TIPPED = 0.002  # the share of a mask's pixels whose class rounding may change
OFF_BY_ONE = {  # by whether the labels were reduced
    False: "The masks' values are mostly one above the model's classes. If they count from 1, pass --reduce-labels. If "
    "they count from 0, they are for other classes than this model's.",
    True: "The masks' values are mostly the model's classes as they stand. If they count from 0, pass "
    "--no-reduce-labels. If they count from 1, they are for other classes than this model's.",
}


class Segment(InferenceTask):
    name, reported = "segment", "segmentation"
    meaning = "The outputs are for classes, of which each pixel has one"
    has_names = False
    has_classes = resizes = gives_masks = reads_maps = drafts = True
    labels: tuple[str, ...]

    def __init__(self, spec: AnySpec, basis: str | None) -> None:
        super().__init__(spec, basis)
        if not (found := pixel_map(spec.output_shape, spec.preprocess.crop)):
            raise TersaError(
                f"This model gives {'×'.join(map(str, spec.output_shape))} values per image, which are no map of its "
                "picture, so --task segment does not apply."
            )
        if spec.preprocess.crops:
            raise TersaError(
                "This model's preprocessing crops each picture, so a mask would miss its edges. Pass the original "
                "model, with --resize H,W or --letterbox."
            )
        self.map, self.grid, channels = found, Grid(spec.preprocess, SAMPLED_SIDE), found.channels
        if channels > MAX_CLASSES or (channels > 1 and spec.activation == "sigmoid"):
            cause = f"over {MAX_CLASSES:,} classes" if channels > MAX_CLASSES else "a separate chance for each class"
            raise TersaError(f"This model gives {cause}, so --task segment does not apply. Pass --task regression.")
        names = spec.labels or tuple(map(str, range(max(channels, 2))))
        names = tuple(f"{name} ({index})" if names.count(name) > 1 else name for index, name in enumerate(names))
        self.labels = ("background", *names) if channels == len(names) == 1 else names
        if len(self.labels) != max(channels, 2):
            raise TersaError(f"The model has {channels} outputs for each pixel, but {len(names)} classes are named.")

    def logits(self, output: np.ndarray) -> np.ndarray:
        """(classes, height, width). A lone channel is the second class's logit, or its chance."""
        if len(planes := self.map.planes(output)) > 1:
            return planes
        even = {"sigmoid": 0.5, "log_sigmoid": math.log(0.5)}.get(self.spec.activation or "", 0)
        return np.concatenate([np.full_like(planes, even), planes])

    def mask(self, output: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Returns the class of each pixel, for a picture of this (width, height)."""
        return class_map(self.logits(output), size, self.spec.preprocess.extent(size))

    def scored(self, pixels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """A grid of each mask's pixels."""
        masks = (class_map(self.logits(output), self.spec.preprocess.crop[::-1]) for output in outputs)
        grids = np.array(list(map(self.grid.sample, masks, pixels)), np.float16)
        grids[~np.isfinite(outputs).reshape(len(outputs), -1).all(1)] = np.nan
        return grids

    def same_up_to_rounding(self, before: np.ndarray, now: np.ndarray) -> bool:
        return bool((before != now).mean() <= TIPPED)

    def rows(self, output: np.ndarray, options: RowOptions, picture: Picture) -> list[Row]:
        mask = self.mask(output, picture.shape[1::-1] if isinstance(picture, np.ndarray) else upright_size(picture)[0])
        shares = dict(zip(self.labels, self.mix(mask[None])[0].tolist(), strict=True))
        return [{"label": None, "score": None, "shares": shares, "mask": mask}]

    def draw(self, image: Image.Image, output: np.ndarray, options: RowOptions) -> None:
        draw_classes(image, self.mask(output, image.size), self.labels)

    def panels(self, output: np.ndarray) -> dict[str, np.ndarray]:
        return {"The mask": class_colours(len(self.labels))[self.mask(output, self.spec.preprocess.crop[::-1])]}

    def change(self, before: np.ndarray, after: np.ndarray) -> Row:
        return {"iou": image_iou(Overlap.of(before, after, len(self.labels))).item()}

    def shown(self, picture: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        return mask_changes(in_three_colours(picture), before.astype(np.uint16), after.astype(np.uint16))

    def mix(self, outputs: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(x.astype(np.intp).ravel(), minlength=len(self.labels)) / x.size for x in outputs])

    def unlabelled(self, images: int) -> np.ndarray:
        return np.full((images, *self.grid.shape), np.nan, np.float16)

    @property
    def reduces_labels(self) -> bool:
        stated = self.label_options.reduce_labels
        return self.spec.preprocess.reduce_labels if stated is None else stated

    def true_masks(self, listing: Listing, files: list[Path]) -> Masks:
        return Masks(listing.path, files, self.labels, self.label_options.ignore, self.reduces_labels)

    def map_reader(self, listing: Listing, files: list[Path]) -> Callable[[Path, Picture], np.ndarray]:
        def read(file: Path, image: Picture) -> np.ndarray:
            mask = masks.read(file, image)
            return np.where(mask == IGNORED, np.float32("nan"), mask.astype(np.float32))

        masks = self.true_masks(listing, files)
        return read

    def label_check(
        self, original: np.ndarray, splits: np.ndarray, budget: Budget, where: str = "", cure: str = ""
    ) -> LabelCheck:
        return MaskCheck(original, splits, budget, self.labels, where, cure)

    def coverage(
        self, budget: Any, original: np.ndarray, labels: np.ndarray, calibrating: int | None = None
    ) -> Coverage:
        truth, ignore = truth_of(original, labels), self.label_options.ignore
        overlap = overlap_of(truth, original, len(self.labels))
        counts, ious = (overlap.expected > 0).sum(0), np.array([iou or 0 for iou in overlap.by_class()])
        limit, ignored = RECALL_BUDGET * budget.max_drop, None if ignore is None else ignore - self.reduces_labels
        classes = [index for index in range(len(self.labels)) if index != ignored]
        has_masks = np.full(len(self.labels), labelled(labels).any())
        return MaskCoverage(self.labels, counts, len(truth), limit, calibrating, classes, misplacing(ious), has_masks)

    def draft_head(self) -> "Head":
        from tersa.tasks.heads import MaskHead

        return MaskHead(self.map.channels, self.map, self.grid.step, self.spec.activation)

    def evaluate(self, runner: Runner, listing: Listing) -> Row:
        notes, files, reduce_labels = list[str](), cast(list[Path], listing.pictures), self.reduces_labels
        if reduce_labels and self.label_options.reduce_labels is None:
            notes.append("As the model's processor states, 0 is left out of the masks and the classes count from 1.")
        images = with_masks(listing, self.label_options.masks)
        cure = "Keep them in a folder `images`, and a PNG of the same name for each in a folder `masks`."
        while True:
            scored = HeldOut(runner, listing, images, cure)
            own = [files[number] for number in scored.labelled.labels]
            if (true := self.true_masks(listing, own)).has_a_class:
                break
            # As in a test split whose truth is kept secret.
            images = images.subset(index for index, split in enumerate(images.splits) if split != scored.name)
            if scored.name == "all" or not images.held_out():
                raise TersaError(f"Every pixel of the masks in {listing.path} is ignored. Check --ignore.")
            notes.append(f"Every pixel of the masks of the {scored.name} split is ignored, so that is not scored.")
        owners = dict(zip(scored.labelled.labels, scored.labelled.pictures, strict=True))
        notes += ["The masks are black and white, so white is taken as the second class."] * true.is_black_and_white
        overlaps, shifted, shift = list[Overlap](), 0, 1 if reduce_labels else -1
        for number, output in scored:
            truth = true.read(files[number], owners[number])
            found, truth = self.mask(output, truth.shape[::-1])[truth != IGNORED], truth[truth != IGNORED]
            overlaps.append(Overlap.of(truth, found, len(self.labels)))
            shifted += int((truth + shift == found).sum())
        overlap = Overlap.stacked(overlaps)
        if shifted > 2 * overlap.shared.sum() and 2 * shifted > overlap.expected.sum():
            raise TersaError(OFF_BY_ONE[reduce_labels])
        ious = dict(zip(self.labels, overlap.by_class(), strict=True))
        figures = {"iou_by_class": ious, "pixel_accuracy": float(overlap.shared.sum() / overlap.expected.sum())}
        facts = scored.facts()
        return with_interval("miou", overlap.mean_iou()) | figures | facts | {"notes": notes + facts["notes"]}

    def budget(self, tolerance: Tolerance, outputs: np.ndarray, notes: list[str]) -> "MaskBudget":
        return MaskBudget(tolerance["max_drop"], len(self.labels))

    def findings(self, budget: Any, quality: Quality, original: np.ndarray) -> list[str]:
        images = (self.mix(original) > 0).sum(0)
        rare = np.flatnonzero((images > 0) & (images * np.count_nonzero(images) < len(original)))
        names = ", ".join(f"{self.labels[n]} in {images[n]}" for n in sorted(rare, key=images.__getitem__)[:5])
        return [f"Some classes are in few calibration images, which widens the bound: {names}."] if names else []

    def class_rows(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Row]:
        classes = len(self.labels)
        overlap = overlap_of(original, new, classes)
        columns: dict[str, Any] = {"label": self.labels, "images": (overlap.expected > 0).sum(0).tolist()}
        columns["iou"] = overlap.by_class()
        if labelled(labels).any():
            columns["original_true_iou"] = overlap_of(labels, original, classes).by_class()
            columns["true_iou"] = overlap_of(labels, new, classes).by_class()
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return sorted((row for row in rows if row["images"]), key=lambda row: row["iou"])
