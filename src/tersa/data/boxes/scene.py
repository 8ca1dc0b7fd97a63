"""One image with its objects, in the pixels of the picture as a viewer shows it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from tersa.data.boxes.drawn import Drawn, Outline
from tersa.errors import TersaError, first_line
from tersa.models.picture import FORMATS, upright_size

OVERHANG = 1  # a pixel past the edge is only another way of counting
# For each EXIF orientation that swaps the axes: whether x, then y, is mirrored after the swap.
MIRRORED = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


@dataclass(frozen=True)
class Scene:
    name: str
    path: Path
    size: tuple[int, int]  # width, height
    boxes: np.ndarray  # (K, 4): xmin, ymin, xmax, ymax
    labels: np.ndarray  # (K,)
    crowd: np.ndarray  # (K,): a region of many objects, which is neither trained on nor counted
    outlines: tuple[Outline | None, ...]
    canvas: tuple[float, float]  # the size that the outlines were drawn on
    rotation: int | None  # the EXIF orientation, if they were drawn without it

    @property
    def outlined(self) -> bool:
        return all(outline is not None or crowd for outline, crowd in zip(self.outlines, self.crowd, strict=True))

    def only(self, kept: np.ndarray) -> "Scene":
        outlines = tuple(self.outlines[index] for index in np.arange(len(self.outlines))[kept])
        return replace(
            self, boxes=self.boxes[kept], labels=self.labels[kept], crowd=self.crowd[kept], outlines=outlines
        )

    def masks(self, size: tuple[int, int]) -> Iterator[np.ndarray]:
        """Each object's (height, width) mask, with the picture stretched to `size`."""
        for outline in self.outlines:
            if self.rotation is None:
                yield _rasterized(outline, self.canvas, size)
            else:
                across, down = (-1 if mirrored else 1 for mirrored in MIRRORED[self.rotation])
                yield _rasterized(outline, self.canvas, size[::-1]).T[::down, ::across]


def scene_of(name: str, path: Path, drawn: Drawn, classes: dict[str, int], anomalies: Counter[str]) -> Scene:
    """Boxes are rounded and sorted, so that the same labels give the same scene in any format."""
    size, orientation = upright_size(path)
    shapes = [shape for shape in drawn.shapes if shape.label in classes]
    canvas = drawn.size or size
    rotation = orientation if orientation in MIRRORED and canvas != size and canvas == size[::-1] else None
    corners = np.array([shape.box for shape in shapes], float).reshape(-1, 2, 2) / canvas
    if rotation:
        corners = corners[..., ::-1]
        corners = np.where(MIRRORED[rotation], 1 - corners[:, ::-1], corners)
        anomalies["Images labelled before their EXIF rotation, whose labels were turned with them"] += 1
    elif canvas not in (size, (1, 1)):
        anomalies["Images of another size than their labels state, whose labels were scaled"] += 1
    corners = (corners * size).round(2)
    inside = corners.clip(0, size) + 0.0  # no negative zero
    has_area, visible = ((part[:, 1] > part[:, 0]).all(1) for part in (corners, inside))
    anomalies["Boxes left out as they have no area"] += int((~has_area).sum())
    anomalies["Boxes left out as they are outside the image"] += int((has_area & ~visible).sum())
    anomalies["Boxes cut at the image's edge"] += int((visible & (abs(corners - inside) > OVERHANG).any((1, 2))).sum())
    boxes, labels = inside.reshape(-1, 4), np.array([classes[shape.label] for shape in shapes], np.int64)
    crowd, outlines = np.array([shape.crowd for shape in shapes], bool), tuple(shape.outline for shape in shapes)
    order = np.lexsort([*boxes.T, labels])
    return Scene(name, path, size, boxes, labels, crowd, outlines, canvas, rotation).only(order[visible[order]])


def _rasterized(outline: Outline | None, canvas: tuple[float, float], size: tuple[int, int]) -> np.ndarray:
    if outline is None:
        return np.zeros(size[::-1], bool)
    if isinstance(outline, list):
        points = [(np.reshape(polygon, (-1, 2)) / canvas).clip(-1, 2) * size for polygon in outline]
        runs = coco_mask.merge(coco_mask.frPyObjects([part.round(2).ravel().tolist() for part in points], *size[::-1]))
        return coco_mask.decode(runs).astype(bool)
    if isinstance(outline, dict):
        counts = outline["counts"]
        mask = np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(outline["size"], order="F")
    else:
        try:
            with Image.open(outline[0], formats=FORMATS) as palette:
                mask = np.asarray(palette.getchannel(0)) == outline[1]
        except (OSError, ValueError, SyntaxError) as error:
            raise TersaError(f"{outline[0]} cannot be read: {first_line(error)}. Replace or remove it.") from error
    return np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))
