"""A class for each pixel. The budget is on the mean IoU with the original's masks."""

import math
import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image

from tersa.certify.bounds import Condition, ratio_losses
from tersa.certify.budget import EXACT, Quality, Tolerance
from tersa.data.dataset import Dataset
from tersa.data.listing import Listing
from tersa.data.mask_files import find_masks, with_masks
from tersa.data.masks import IGNORED, Masks
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.measure.intervals import mean_estimate, with_interval
from tersa.measure.overlap import Overlap
from tersa.models.any_spec import AnySpec
from tersa.models.picture import Picture, in_three_colours, upright_size
from tersa.report.drawing import class_colours, draw_classes, mask_changes
from tersa.tasks.base import HeldOut, InferenceTask, Row, RowOptions
from tersa.tasks.maps import class_map, pixel_layout

SAMPLED_SIDE = 128  # of the grid of each image's pixels that the budget sees
MAX_CLASSES = 2048  # float16 holds whole numbers up to here, and also the NaN of a broken output
STRAY = 1e-3  # of all pixels; a class with far fewer hardly guides the search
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
    has_classes = resizes = gives_masks = True
    labels: tuple[str, ...]

    def __init__(self, spec: AnySpec, basis: str | None) -> None:
        super().__init__(spec, basis)
        if not (layout := pixel_layout(spec.output_shape, spec.preprocess.crop)):
            raise TersaError(
                f"This model gives {'×'.join(map(str, spec.output_shape))} values per image, which are no map of its "
                "picture, so --task segment does not apply."
            )
        if spec.preprocess.crops:
            raise TersaError(
                "This model's preprocessing crops each picture, so a mask would miss its edges. Pass the original "
                "model, with --resize H,W or --letterbox."
            )
        self.layout, channels = layout, {"plane": 1, "channels_last": spec.output_shape[-1]}.get(layout)
        channels = channels or spec.output_shape[0]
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
        planes = output[None] if self.layout == "plane" else output
        planes = planes.transpose(2, 0, 1) if self.layout == "channels_last" else planes
        if len(planes) > 1:
            return planes
        even = {"sigmoid": 0.5, "log_sigmoid": math.log(0.5)}.get(self.spec.activation or "", 0)
        return np.concatenate([np.full_like(planes, even), planes])

    def mask(self, output: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Returns the class of each pixel, for a picture of this (width, height)."""
        return class_map(self.logits(output), size, self.spec.preprocess.extent(size))

    def scored(self, pixels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """A grid of each mask's pixels. The image alone decides where the grid starts."""
        height, width = self.spec.preprocess.crop
        step, grids = min(math.ceil(max(height, width) / SAMPLED_SIDE), height, width), []
        for image, output in zip(pixels, outputs, strict=True):
            top, left = np.random.default_rng(zlib.crc32(image.tobytes())).integers(step, size=2)
            grid = self.mask(output, (width, height))[top::step, left::step][: height // step, : width // step]
            grids.append(grid if np.isfinite(output).all() else np.full(grid.shape, np.nan))
        return np.array(grids, np.float16)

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
        return {"iou": _image_iou(Overlap.of(before, after, len(self.labels))).item()}

    def shown(self, picture: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        return mask_changes(in_three_colours(picture), before.astype(np.uint16), after.astype(np.uint16))

    def mix(self, outputs: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(x.astype(np.intp).ravel(), minlength=len(self.labels)) / x.size for x in outputs])

    def known_labels(self, listing: Listing) -> tuple[Dataset, np.ndarray]:
        """True masks are no images, and the budget does not read them."""
        images = replace(find_masks(listing)[0], source=listing.matched(None).source)
        return images, self.unlabelled(len(images))

    def evaluate(
        self,
        runner: Runner,
        listing: Listing,
        ignore: int | None = None,
        reduce_labels: bool | None = None,
        masks: str | os.PathLike[str] | None = None,
    ) -> Row:
        notes, files = list[str](), cast(list[Path], listing.pictures)
        if reduce_labels is None and (reduce_labels := self.spec.preprocess.reduce_labels):
            notes.append("As the model's processor states, 0 is left out of the masks and the classes count from 1.")
        images = with_masks(listing, None if masks is None else Path(masks))
        cure = "Keep them in a folder `images`, and a PNG of the same name for each in a folder `masks`."
        while True:
            scored = HeldOut(runner, listing, images, cure)
            own = [files[number] for number in scored.labelled.labels]
            if (true := Masks(listing.path, own, self.labels, ignore, bool(reduce_labels))).has_a_class:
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
            raise TersaError(OFF_BY_ONE[bool(reduce_labels)])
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

    def class_rows(self, original: np.ndarray, new: np.ndarray) -> list[Row]:
        overlap = _overlap(original, new, len(self.labels))
        columns = zip(self.labels, (overlap.expected > 0).sum(0).tolist(), overlap.by_class(), strict=True)
        rows = [Row(label=label, images=images, iou=iou) for label, images, iou in columns if images]
        return sorted(rows, key=lambda row: row["iou"])


@dataclass(frozen=True)
class MaskBudget:
    """In points of mean IoU, over the classes that the original gives. Each is pooled over all of the images."""

    max_drop: float
    classes: int

    def overlap(self, original: np.ndarray, new: np.ndarray) -> Overlap:
        overlap = _overlap(original, new, self.classes)
        return overlap.only(overlap.expected.sum(0) > 0)

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        """Masks move in step with the error in the logits, so it is their squares that add up."""
        overlap = self.overlap(original, new)
        wrong, union = (overlap.union - overlap.shared).sum(0), overlap.union.sum(0)
        return float((wrong / (union + STRAY * original.size)).mean() ** 2)

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        return 100 * math.sqrt(self.distortion(original, new)) / max(self.max_drop, EXACT)

    def conditions(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Condition]:
        """An image that is wholly wrong costs more if it is one of the few that show a class."""
        overlap = self.overlap(original, new)
        pairs = zip(100 * (overlap.union - overlap.shared).T, overlap.union.T, strict=True)
        losses = np.mean([ratio_losses(wrong, union) for wrong, union in pairs], 0)
        shares = (overlap.expected > 0).mean(0)
        return [Condition("iou_drop", losses, self.max_drop, worst=100 * max(1, 1 / (len(shares) * shares.min())))]

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        overlap = self.overlap(original, new)
        return {"mean_iou": overlap.mean_iou(), "same_pixels": mean_estimate(overlap.shared.sum(1) / original[0].size)}

    def can_fail(self, original: np.ndarray) -> bool:
        return self.max_drop < 100

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        ious = _image_iou(_overlap(original, new, self.classes))
        return [int(index) for index in np.argsort(ious, kind="stable") if ious[index] < 1]


def _overlap(original: np.ndarray, new: np.ndarray, classes: int) -> Overlap:
    pairs = zip(original, np.nan_to_num(new), strict=True)
    return Overlap.stacked([Overlap.of(before, after, classes) for before, after in pairs])


def _image_iou(overlap: Overlap) -> np.ndarray:
    """For each image, the mean over the classes in either of its masks."""
    return (overlap.shared / np.maximum(overlap.union, 1)).sum(1) / (overlap.union > 0).sum(1)
