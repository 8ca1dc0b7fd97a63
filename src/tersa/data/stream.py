"""Decodes pictures a few at a time, so that memory does not grow with the folder."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from tersa.data.images import UnreadableImage, read_image, to_rgb
from tersa.errors import TersaError
from tersa.models.preprocess import Preprocess
from tersa.progress import notice, track

Item = TypeVar("Item")
Picture = Path | Image.Image | np.ndarray

CHUNK = 32
DECODERS = 4


class Stream:
    """Yields (position, resized uint8 picture). A broken file is named, skipped and kept in `skipped`."""

    def __init__(self, pictures: Sequence[Picture], preprocess: Preprocess, title: str = "Reading images") -> None:
        self.pictures, self.preprocess, self.title = pictures, preprocess, title
        self.skipped: list[str] = []

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        # Decoding and the model take turns with all the cores: run together, they stall the model's threads.
        ready: deque[np.ndarray | UnreadableImage] = deque()
        unannounced: deque[UnreadableImage] = deque()  # held back, so that a wholly broken folder gets one message
        any_read = False
        with ThreadPoolExecutor(DECODERS) as pool:
            for position in track(range(len(self.pictures)), self.title):
                if not ready:
                    ready.extend(pool.map(self._decode, self.pictures[position : position + CHUNK]))
                result = ready.popleft()
                if isinstance(result, UnreadableImage):
                    self.skipped.append(str(result))
                    unannounced.append(result)
                else:
                    any_read = True
                    yield position, result
                while any_read and unannounced:
                    notice(f"Skipped: {unannounced.popleft()}", always=True)
        if not self.pictures:
            raise TersaError("The list of images is empty.")
        if not any_read:
            count = len(self.skipped)
            raise TersaError(self.skipped[0] + (f" None of the {count} images can be read." if count > 1 else ""))

    def _decode(self, picture: Picture) -> np.ndarray | UnreadableImage:
        try:
            image = open_picture(picture, self.preprocess)
        except UnreadableImage as error:
            return error
        return self.preprocess.fit(image)


def open_picture(picture: Picture, preprocess: Preprocess) -> Image.Image:
    if isinstance(picture, Path):
        return read_image(picture, preprocess.longest_side)
    return to_rgb(Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture)


def picture_digest(picture: np.ndarray) -> str:
    """Equal for copies."""
    return hashlib.sha256(picture.tobytes()).hexdigest()


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
