"""Random views of a scene. A view's picture and its targets follow, each by itself, from the same two numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from tersa.data.augment import Augment, orientation, turned
from tersa.data.boxes.scene import Scene
from tersa.models.preprocess import Preprocess

ZOOM, STRETCH = 1.3, 1.15  # at most, either way
VISIBLE = 0.25  # of its box, for an object to stay in a view


@dataclass(frozen=True)
class _Frame:
    """The picture is stretched to `size`, and the input is cut from it at `corner`. Both are (x, y)."""

    size: tuple[int, int]
    corner: tuple[int, int]
    mirrored: bool
    turns: int


def turned_corners(corners: np.ndarray, mirrored: bool, turns: int) -> np.ndarray:
    """Moves boxes as `turned` moves their image. `corners` are (N, 2, 2), in shares of its sides."""
    if mirrored:
        corners = np.stack([1 - corners[..., 0], corners[..., 1]], -1)
    for _ in range(turns):
        corners = np.stack([corners[..., 1], 1 - corners[..., 0]], -1)
    return np.sort(corners, 1)


@dataclass(frozen=True)
class SceneViews:
    scenes: Sequence[Scene]
    preprocess: Preprocess
    augment: Augment

    def __len__(self) -> int:
        return len(self.scenes)

    def picture(self, index: int, view: int) -> np.ndarray:
        frame, resample = self._frame(index, view), Image.Resampling[self.preprocess.interpolation.upper()]
        with self.preprocess.decoded(self.scenes[index].path) as image:
            return self._cut(image.resize(frame.size, resample), frame)

    def target(self, index: int, view: int, masks: bool) -> dict[str, np.ndarray]:
        frame, scene, size = self._frame(index, view), self.scenes[index], np.array(self.preprocess.crop[::-1])
        whole = scene.boxes.reshape(-1, 2, 2) / scene.size * frame.size - frame.corner
        corners = whole.clip(0, size)
        kept = ~scene.crowd & (np.diff(corners, axis=1).prod((1, 2)) > VISIBLE * np.diff(whole, axis=1).prod((1, 2)))
        corners = turned_corners(corners[kept] / size, frame.mirrored, frame.turns)
        target = {"boxes": (corners * size).reshape(-1, 4).astype(np.float32), "labels": scene.labels[kept]}
        if masks:
            cut = [self._cut(Image.fromarray(mask), frame) for mask in scene.only(kept).masks(frame.size)]
            target["masks"] = np.array(cut, np.uint8).reshape(-1, *self.preprocess.crop)
        return target

    def _frame(self, index: int, view: int) -> _Frame:
        size = np.array(self.preprocess.crop[::-1])
        if not view or self.augment == "none":
            return _Frame((int(size[0]), int(size[1])), (0, 0), False, 0)
        random = np.random.default_rng([view, index])
        stretched = (
            (size * ZOOM ** random.uniform(-1, 1) * STRETCH ** random.uniform(-0.5, 0.5, 2)).round().astype(np.int64)
        )
        left, top = ((stretched - size) * random.random(2)).round().astype(np.int64).tolist()
        return _Frame(
            (int(stretched[0]), int(stretched[1])), (left, top), *orientation(self.preprocess, self.augment, random)
        )

    def _cut(self, image: Image.Image, frame: _Frame) -> np.ndarray:
        (left, top), (height, width) = frame.corner, self.preprocess.crop
        return turned(np.asarray(image.crop((left, top, left + width, top + height))), frame.mirrored, frame.turns)
