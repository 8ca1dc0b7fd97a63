"""Outputs with a vector at each of many positions: tokens, or a map."""

import zlib
from typing import Literal

import numpy as np

from tersa.errors import TersaError

Layout = Literal["tokens", "plane", "channels_first", "channels_last"]

SAMPLED_VALUES, FEWEST_POSITIONS = 8192, 8  # of each image


def layout_of(shape: tuple[int, ...], numbers: bool = False) -> Layout:
    """Of one image's output. With `numbers`, two axes are a plane with one at each position."""
    if len(shape) == 2:
        return "plane" if numbers else "tokens"
    return "channels_last" if shape[0] == shape[1] != shape[2] else "channels_first"


def as_vectors(output: np.ndarray, layout: Layout) -> np.ndarray:
    """(positions, channels)"""
    if layout == "plane":
        return output.reshape(-1, 1)
    return output.reshape(len(output), -1).T if layout == "channels_first" else output.reshape(-1, output.shape[-1])


def sampled(pixels: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Some positions, so that a search can keep every candidate's outputs. The image alone decides which."""
    count = min(max(SAMPLED_VALUES // vectors.shape[1], FEWEST_POSITIONS), len(vectors))
    return vectors[np.random.default_rng(zlib.crc32(pixels.tobytes())).choice(len(vectors), count, replace=False)]


def refuse_map(task: str, shape: tuple[int, ...]) -> None:
    if len(shape) > 1:
        raise TersaError(
            f"This model gives {'×'.join(map(str, shape))} values per image, and not one vector, so --task {task} does "
            "not apply. Pass --task features or --task regression."
        )
