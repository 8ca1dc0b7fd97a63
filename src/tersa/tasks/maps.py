"""Outputs with a vector at each of many positions: tokens, or a map."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np
from PIL import Image

from tersa.errors import TersaError
from tersa.models.preprocess import Preprocess
from tersa.models.spec import MapShape

Layout = Literal["tokens", "plane", "channels_first", "channels_last"]

SAMPLED_VALUES, FEWEST_POSITIONS = 8192, 8  # of each image
MISFIT = 0.25  # between the logarithms of two proportions, which strides and padding can account for


def layout_of(shape: tuple[int, ...], numbers: bool = False) -> Layout:
    """Guesses the layout of one image's output. With `numbers`, two axes are a plane with one at each position."""
    if len(shape) == 2:
        return "plane" if numbers else "tokens"
    return "channels_last" if shape[0] == shape[1] != shape[2] else "channels_first"


def pixel_map(shape: tuple[int, ...], size: tuple[int, int]) -> MapShape | None:
    """Finds the layout in which two axes have about the proportions of the picture's height and width."""

    def misfit(one: MapShape) -> float:
        return abs(np.log(one.grid[0] / one.grid[1] * size[1] / size[0]))

    layouts: dict[int, list[Any]] = {2: ["plane"], 3: ["channels_first", "channels_last"]}
    readings = (MapShape(shape=shape, layout=layout) for layout in layouts.get(len(shape), []))
    return min((one for one in readings if misfit(one) < MISFIT), key=misfit, default=None)


@dataclass(frozen=True)
class Grid:
    """Evenly spaced pixels of a model's input, on which a map is scored. The image alone decides where they start."""

    preprocess: Preprocess
    most: int  # along a side

    @property
    def step(self) -> int:
        return min(math.ceil(max(self.preprocess.crop) / self.most), *self.preprocess.crop)

    @property
    def shape(self) -> tuple[int, int]:
        return self.preprocess.crop[0] // self.step, self.preprocess.crop[1] // self.step

    def sample(self, values: np.ndarray, pixels: np.ndarray, extent: Sequence[float] = (0, 0, 1, 1)) -> np.ndarray:
        """The nearest of some (rows, columns, ...) values that cover this `extent` of the input. Outside it, NaN."""
        starts = np.random.default_rng(zlib.crc32(pixels.tobytes())).integers(self.step, size=2)
        places, inside = [], []
        for axis, (low, high) in enumerate([extent[1::2], extent[::2]]):
            centres = (starts[axis] + self.step * np.arange(self.shape[axis]) + 0.5) / self.preprocess.crop[axis]
            shares = (centres - low) / (high - low)
            places.append((shares * values.shape[axis]).astype(np.intp).clip(0, values.shape[axis] - 1))
            inside.append((shares >= 0) & (shares < 1))
        sampled = values[np.ix_(*places)].astype(np.float32)
        sampled[~np.outer(*inside)] = np.nan
        return sampled


def class_map(logits: np.ndarray, size: tuple[int, int], extent: Sequence[float] = (0, 0, 1, 1)) -> np.ndarray:
    """The likeliest class at each pixel of a (width, height), from (classes, rows, columns) logits resized bilinearly.

    The `extent` is the part of them that is read, in shares. It resizes one class at a time, and only those that
    could win between some four neighbours.
    """
    padded = np.pad(logits, [(0, 0), (0, 1), (0, 1)], mode="edge")
    corners = [padded[:, :-1, :-1], padded[:, :-1, 1:], padded[:, 1:, :-1], padded[:, 1:, 1:]]
    could_win = (reduce(np.maximum, corners) >= reduce(np.minimum, corners).max(0)).any((1, 2))
    best = np.full(size[::-1], -np.inf, np.float32)
    classes = np.zeros(size[::-1], np.min_scalar_type(len(logits) - 1))
    window = (np.array(extent) * (2 * logits.shape[:0:-1])).tolist()
    for index in np.flatnonzero(could_win):
        plane = Image.fromarray(logits[index].astype(np.float32))
        resized = np.asarray(plane.transform(size, Image.Transform.EXTENT, window, Image.Resampling.BILINEAR))
        classes[resized > best] = index
        np.maximum(best, resized, out=best)
    return classes


def as_vectors(output: np.ndarray, layout: Layout) -> np.ndarray:
    """Views one image's output as (positions, channels)."""
    if layout == "plane":
        return output.reshape(-1, 1)
    return output.reshape(len(output), -1).T if layout == "channels_first" else output.reshape(-1, output.shape[-1])


def sampled(pixels: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Some positions, so that a search can keep every candidate's outputs. The image alone decides which."""
    count = min(max(SAMPLED_VALUES // vectors.shape[1], FEWEST_POSITIONS), len(vectors))
    return vectors[np.random.default_rng(zlib.crc32(pixels.tobytes())).choice(len(vectors), count, replace=False)]


def refuse_map(task: str, shape: tuple[int, ...]) -> None:
    """Refuses a map, for a task that needs one vector per image."""
    if len(shape) > 1:
        raise TersaError(
            f"This model gives {'×'.join(map(str, shape))} values per image, and not one vector, so --task {task} does "
            "not apply. Pass --task segment, features or regression."
        )
