"""Resizes as OpenCV and TensorFlow do by default: each new pixel reads only its nearest old ones."""

from collections.abc import Callable

import numpy as np

CUBIC = -0.75  # OpenCV's slope at a distance of one


def _cubic(x: np.ndarray) -> np.ndarray:
    return np.where(x <= 1, ((CUBIC + 2) * x - CUBIC - 3) * x**2 + 1, CUBIC * (x - 1) * (x - 2) ** 2)


# Each has the neighbours that it reads on a side, and their weights by distance.
KERNELS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _cubic),
}


def without_antialias(
    picture: np.ndarray, size: tuple[int, int], window: tuple[int, int, int, int], kernel: str
) -> np.ndarray:
    """The (left, top, right, bottom) window of a uint8 picture, once that is resized to this (height, width)."""
    (reach, weight_at), (left, top, right, bottom) = KERNELS[kernel], window
    for axis, places in enumerate([np.arange(top, bottom), np.arange(left, right)]):
        length = picture.shape[axis]
        centres = (places + 0.5) * length / size[axis] - 0.5
        neighbours = np.floor(centres).astype(np.intp) + np.arange(1 - reach, 1 + reach)[:, None]
        shape = [-1 if one == axis else 1 for one in range(picture.ndim)]
        weights = weight_at(abs(neighbours - centres)).astype(np.float32)
        parts = zip(neighbours.clip(0, length - 1), weights, strict=True)
        picture = np.add.reduce([picture.take(rows, axis) * weight.reshape(shape) for rows, weight in parts])
    return picture.round().clip(0, 255).astype(np.uint8)
