"""Average precision, from the COCO evaluator, with an interval."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tersa.data.boxes.found import Found, encoded
from tersa.data.boxes.scene import Scene
from tersa.measure.intervals import Estimate, seeds_estimate

FIGURES = {"map50": 1, "map50_95": 0, "map75": 2, "ap_small": 3, "ap_medium": 4, "ap_large": 5}  # in COCOeval.stats
SIZES = "Small objects", "Medium objects", "Large objects"  # COCO's, after its range of all sizes
MOST_GROUPS = 100
RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class _Matches:
    """One class at an IoU of 0.5. The first three have an entry per detection, best first."""

    scores: np.ndarray
    right: np.ndarray
    images: np.ndarray
    truths: np.ndarray  # per image

    def precision(self, counted: np.ndarray) -> float:
        """COCO's average precision over the `counted` images."""
        hits, truths = self.right[counted[self.images]].cumsum(), self.truths[counted].sum()
        if not truths:
            return np.nan
        precisions = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1))[::-1])[::-1]
        return float(np.append(precisions, 0)[np.searchsorted(hits / truths, RECALLS)].mean())


class AveragePrecision:
    """Of boxes, or of `masks`."""

    def __init__(self, scenes: Sequence[Scene], found: Sequence[Found], classes: int, masks: bool = False) -> None:
        truths = [_truths(scene, masks) for scene in scenes]
        answers = [_entries(one.boxes, one.labels, one.masks if masks else None, score=one.scores) for one in found]
        self.images = len(scenes)
        with redirect_stdout(io.StringIO()):
            self._run = COCOeval(
                _coco(scenes, truths, classes), _coco(scenes, answers, classes), "segm" if masks else "bbox"
            )
            self._run.evaluate()
            self._run.accumulate()
            self._run.summarize()

    def figures(self) -> dict[str, float | None]:
        """Returns COCO's figures, with None for a size of which the data has no object."""
        return {name: float(self._run.stats[at]) if self._run.stats[at] >= 0 else None for name, at in FIGURES.items()}

    def by_class(self) -> list[float | None]:
        """AP at an IoU of 0.5."""
        return [float(ap) if ap >= 0 else None for ap in self._run.eval["precision"][0, :, :, 0, -1].mean(0)]

    def pseudo_values(self) -> np.ndarray:
        """One per image or group of images, whose mean is mAP50 and whose spread is its jackknife error.

        They can be paired and averaged like a classifier's hits.
        """
        return self._pseudo_values(self._matches)

    def pseudo_values_by_part(self, classes: Sequence[str]) -> dict[str, np.ndarray]:
        """The same for each size, and for each of these first classes, if the data has such objects."""
        parts = {name: self._matches_of(size) for size, name in enumerate(SIZES, 1)}
        parts |= {f"Class {name}": [own] for name, own in zip(classes, self._matches, strict=False)}
        return {name: self._pseudo_values(part) for name, part in parts.items() if any(m.truths.any() for m in part)}

    def _pseudo_values(self, matches: list[_Matches]) -> np.ndarray:
        count = min(self.images, MOST_GROUPS)
        groups = np.arange(self.images) % count
        every, *each = np.array([[own.precision(groups != group) for own in matches] for group in range(-1, count)])
        whole = np.nanmean(every) if not np.isnan(every).all() else 0.0
        left_out = np.array([np.nanmean(row) if not np.isnan(row).all() else whole for row in each])
        return whole + (count - 1) * (left_out.mean() - left_out)

    def map50(self) -> Estimate:
        return seeds_estimate(self.pseudo_values()[None]).within(0, 1)

    def best_threshold(self) -> float | None:
        """The score from which detections give the highest F1."""
        scores, right = (np.concatenate([getattr(own, part) for own in self._matches]) for part in ("scores", "right"))
        if not right.any():
            return None
        order, truths = np.argsort(-scores), sum(own.truths.sum() for own in self._matches)
        return float(scores[order][(right[order].cumsum() / (np.arange(1, len(order) + 1) + truths)).argmax()])

    @cached_property
    def _matches(self) -> list[_Matches]:
        return self._matches_of(0)

    def _matches_of(self, size: int) -> list[_Matches]:
        # The evaluator's results run by class, then by size with all sizes first, then by image.
        results, stride = self._run.evalImgs, self.images * len(self._run.params.areaRng)
        every = []
        for start in range(size * self.images, len(results), stride):
            rows, truths = [np.zeros((3, 0))], np.zeros(self.images, int)
            for image, result in enumerate(results[start : start + self.images]):
                if result is not None:
                    columns = result["dtScores"], result["dtMatches"][0] > 0, [image] * len(result["dtScores"])
                    rows.append(np.array(columns, float)[:, ~result["dtIgnore"][0].astype(bool)])
                    truths[image] = (result["gtIgnore"] == 0).sum()
            table = np.concatenate(rows, 1)
            scores, right, images = table[:, np.argsort(-table[0], kind="stable")]
            every.append(_Matches(scores, right > 0, images.astype(np.int64), truths))
        return every


def detection_figures(scenes: Sequence[Scene], found: Sequence[Found], classes: Sequence[str]) -> dict[str, Any]:
    """What `eval` and `train` report. Masks are scored on the images whose objects all have one."""
    boxes = AveragePrecision(scenes, found, len(classes))
    interval = boxes.map50()
    figures: dict[str, Any] = boxes.figures() | {"map50_interval": [interval.low, interval.high]}
    figures["ap50_by_class"] = dict(zip(classes, boxes.by_class(), strict=True))
    pairs = [(scene, one) for scene, one in zip(scenes, found, strict=True) if scene.outlined and one.masks is not None]
    if any(not scene.crowd.all() for scene, _ in pairs):
        masks = AveragePrecision([scene for scene, _ in pairs], [one for _, one in pairs], len(classes), masks=True)
        figures |= {f"mask_{name}": value for name, value in masks.figures().items()}
    return figures


def _truths(scene: Scene, masks: bool) -> list[dict[str, Any]]:
    runs = [encoded(mask) for mask in scene.masks(scene.size)] if masks else None
    return _entries(scene.boxes, scene.labels, runs, iscrowd=scene.crowd.astype(np.int64))


def _entries(
    boxes: np.ndarray, labels: np.ndarray, masks: list[dict[str, Any]] | None, **columns: np.ndarray
) -> list[dict[str, Any]]:
    entries = []
    for row, (left, top, right, bottom) in enumerate(boxes.tolist()):
        entry = {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
        if masks is not None:
            entry |= {"segmentation": masks[row], "area": float(coco_mask.area(masks[row]))}
        entries.append(entry | {"category_id": int(labels[row])} | {name: c[row].item() for name, c in columns.items()})
    return entries


def _coco(scenes: Sequence[Scene], entries: list[list[dict[str, Any]]], classes: int) -> COCO:
    flat = [entry | {"image_id": image} for image, own in enumerate(entries) for entry in own]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": n, "width": scene.size[0], "height": scene.size[1]} for n, scene in enumerate(scenes)],
        "categories": [{"id": label} for label in range(classes)],
        "annotations": [entry | {"id": number} for number, entry in enumerate(flat, 1)],  # 0 would mean "no match"
    }
    coco.createIndex()
    return coco
