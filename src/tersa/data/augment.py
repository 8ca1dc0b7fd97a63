"""Random views of a picture, each fixed by its generator, so that any process and any restart draws the same one."""

import math
from typing import Literal

import numpy as np
from PIL import Image

from tersa.models.preprocess import Preprocess

Augment = Literal["none", "crop", "flip", "rotate"]  # each adds to the one before

SMALLEST_AREA = 0.5
WIDEST_STRETCH = 4 / 3


def augmented(image: Image.Image, preprocess: Preprocess, augment: Augment, random: np.random.Generator) -> np.ndarray:
    """(H, W, 3) uint8, as `preprocess.fit` gives."""
    if augment == "none":
        return preprocess.fit(image)
    width, height = image.size
    if isinstance(preprocess.resize, int):  # the model sees pictures undistorted
        scale = min(height / preprocess.crop[0], width / preprocess.crop[1])
        height, width = (side * scale for side in preprocess.crop)  # type: ignore[assignment]
    area, stretch = random.uniform(SMALLEST_AREA, 1), WIDEST_STRETCH ** random.uniform(-1, 1)
    across, down = (
        min(width * math.sqrt(area * stretch), image.width),
        min(height * math.sqrt(area / stretch), image.height),
    )
    left, top = random.uniform(0, image.width - across), random.uniform(0, image.height - down)
    box = left, top, min(left + across, image.width), min(top + down, image.height)
    view = np.asarray(image.resize(preprocess.crop[::-1], Image.Resampling[preprocess.interpolation.upper()], box))
    if augment != "crop" and random.integers(2):
        view = view[:, ::-1]
    if augment == "rotate":
        square = preprocess.crop[0] == preprocess.crop[1]
        view = np.rot90(view, int(random.integers(4)) * (1 if square else 2))
    return view
