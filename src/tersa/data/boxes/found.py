"""What a detector finds in one image, in that image's own pixels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from tersa.models.network_spec import BOX, LABEL, MASK, MASK_SIDE, SCORE
from tersa.models.preprocess import Preprocess


@dataclass(frozen=True)
class Found:
    size: tuple[int, int]  # width, height
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    masks: list[dict[str, Any]] | None  # as COCO's run lengths

    @classmethod
    def of(cls, rows: np.ndarray, preprocess: Preprocess, size: tuple[int, int], min_score: float = 0) -> "Found":
        rows = rows[(rows[:, SCORE] > 0) & (rows[:, SCORE] >= min_score)]
        boxes = to_picture(rows[:, BOX], preprocess, size)
        masks = None
        if rows[:, MASK].shape[1]:
            masks = [encoded(_pasted(small, box, size)) for small, box in zip(rows[:, MASK], boxes, strict=True)]
        return cls(size, boxes, rows[:, SCORE].copy(), rows[:, LABEL].astype(np.int64), masks)

    def decoded_masks(self) -> Iterator[np.ndarray]:
        from pycocotools import mask as coco_mask  # a saved folder is served without it

        return (coco_mask.decode(mask).astype(bool) for mask in self.masks or [])


def to_picture(boxes: np.ndarray, preprocess: Preprocess, size: tuple[int, int]) -> np.ndarray:
    """Moves boxes from the input's pixels to those of a picture of this (width, height), and cuts them at its edges."""
    corner, opposite = preprocess.frame(size).reshape(2, 2)
    return ((boxes.reshape(-1, 2, 2) - corner) * (size / (opposite - corner))).clip(0, size).reshape(-1, 4)


def to_input(boxes: np.ndarray, preprocess: Preprocess, size: tuple[int, int]) -> np.ndarray:
    """The other way."""
    corner, opposite = preprocess.frame(size).reshape(2, 2)
    return (corner + boxes.reshape(-1, 2, 2) * ((opposite - corner) / size)).reshape(-1, 4)


def encoded(mask: np.ndarray) -> dict[str, Any]:
    """Turns a mask into COCO's run lengths."""
    from pycocotools import mask as coco_mask

    runs = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": [int(side) for side in runs["size"]], "counts": runs["counts"].decode()}


def _pasted(small: np.ndarray, box: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    left, top, right, bottom = box.round().astype(np.int64).tolist()
    patch = Image.fromarray(small.reshape(MASK_SIDE, MASK_SIDE))
    patch = patch.resize((max(right - left, 1), max(bottom - top, 1)), Image.Resampling.BILINEAR)
    mask = np.zeros(size[::-1], np.uint8, order="F")
    window = mask[top : top + patch.height, left : left + patch.width]
    window[:] = np.asarray(patch)[: window.shape[0], : window.shape[1]] > 0.5
    return mask
