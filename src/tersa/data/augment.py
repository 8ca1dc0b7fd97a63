"""Random views of a picture, each fixed by its generator, so that any process and any restart draws the same one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from tersa.models.picture import Picture
from tersa.models.preprocess import Preprocess

Augment = Literal["none", "crop", "flip", "rotate"]  # each adds to the one before

SMALLEST_AREA = 0.5
WIDEST_STRETCH = 4 / 3


@dataclass(frozen=True)
class PictureViews:
    pictures: Sequence[Picture]
    preprocess: Preprocess
    augment: Augment

    def __len__(self) -> int:
        return len(self.pictures)

    def picture(self, index: int, view: int) -> np.ndarray:
        """(H, W, 3) uint8. View 0 is the plain picture."""
        random = np.random.default_rng([view, index])
        with self.preprocess.decoded(self.pictures[index]) as image:
            return augmented(image, self.preprocess, self.augment if view else "none", random)


def augmented(image: Image.Image, preprocess: Preprocess, augment: Augment, random: np.random.Generator) -> np.ndarray:
    """Draws a random view: (H, W, 3) uint8, as `preprocess.fit` gives."""
    if augment == "none":
        return preprocess.fit(image)
    width, height = image.size
    if isinstance(preprocess.resize, int):  # the model sees pictures undistorted
        scale = min(height / preprocess.crop[0], width / preprocess.crop[1])
        height, width = (side * scale for side in preprocess.crop)  # type: ignore[assignment]
    area, stretch = random.uniform(SMALLEST_AREA, 1), WIDEST_STRETCH ** random.uniform(-1, 1)
    across = min(width * math.sqrt(area * stretch), image.width)
    down = min(height * math.sqrt(area / stretch), image.height)
    left, top = random.uniform(0, image.width - across), random.uniform(0, image.height - down)
    box = left, top, min(left + across, image.width), min(top + down, image.height)
    view = image.resize(preprocess.crop[::-1], Image.Resampling[preprocess.interpolation.upper()], box)
    mirrored, turns = orientation(preprocess, augment, random)
    return turned(np.asarray(view), mirrored, turns)


def orientation(preprocess: Preprocess, augment: Augment, random: np.random.Generator) -> tuple[bool, int]:
    """Whether to mirror, and how many quarter turns to make after that, anticlockwise."""
    mirrored = augment not in ("none", "crop") and bool(random.integers(2))
    turns = int(random.integers(4)) if augment == "rotate" else 0
    return mirrored, turns if preprocess.crop[0] == preprocess.crop[1] else 2 * turns % 4


def turned(picture: np.ndarray, mirrored: bool, turns: int) -> np.ndarray:
    """Mirrors a picture if asked, and then makes quarter turns."""
    return np.rot90(picture[:, ::-1] if mirrored else picture, turns)
