"""A file takes one size, where a detector's own library gives each picture another. That size is the canvas."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from tersa.data.boxes.found import to_input, to_picture
from tersa.errors import UnreadableImage
from tersa.models.network_spec import BOX, SCORE
from tersa.models.picture import Picture, upright_size
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Run

MEASURED_PICTURES = 256
FITTING = 0.9  # the share of the pictures whose height, and whose width, the canvas holds unshrunk


def own_sizes(pictures: Sequence[Picture], preprocess: Preprocess) -> np.ndarray:
    """The height and width that the library gives some of these pictures. With none, it is a square's."""
    sizes = []
    for picture in pictures[:: len(pictures) // MEASURED_PICTURES + 1]:
        with suppress(UnreadableImage, OSError, ValueError):  # it is named when all are read
            sizes.append(preprocess.own_size(upright_size(picture)[0]))
    return np.array(sizes or [preprocess.crop])


def canvas_for(sizes: np.ndarray) -> tuple[int, int]:
    """If the sizes are all the same, it is that one."""
    height, width = np.quantile(sizes, FITTING, 0, method="higher").tolist()
    return height, width


def usual_size(sizes: np.ndarray) -> tuple[int, int]:
    """The one of the median area."""
    height, width = sizes[np.argsort(sizes.prod(1))[len(sizes) // 2]].tolist()
    return height, width


def of_other_sizes(pictures: Iterable[Picture], preprocess: Preprocess) -> np.ndarray:
    """Each picture whose own size is not the canvas, and None for the others."""
    found = np.full(len(pictures := list(pictures)), None, object)
    for row, picture in enumerate(pictures if preprocess.free_size else ()):
        found[row] = None if preprocess.own_size(upright_size(picture)[0]) == preprocess.crop else picture
    return found


def at_own_size(run: Run, picture: Picture, canvas: Preprocess) -> np.ndarray:
    """Runs a detector on the picture as its library would, and moves its boxes onto the canvas."""
    own, size = canvas.on_canvas(None), upright_size(picture)[0]
    [rows] = run(own.normalize(own.read(picture)[None])).copy()
    rows[:, BOX] = to_input(to_picture(rows[:, BOX], own, size), canvas, size) * (rows[:, SCORE, None] > 0)
    return rows
