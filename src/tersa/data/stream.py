"""Decodes pictures a few at a time, so that memory does not grow with the folder."""

import errno
import hashlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from tersa.errors import TersaError, UnreadableImage
from tersa.models.picture import Picture
from tersa.models.preprocess import Preprocess
from tersa.progress import notice, track
from tersa.resources import default_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

CHUNK = 32
MOST_DECODERS = 4
WARNINGS_SHOWN = 10
PASSING_ERRORS = errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ECONNRESET  # as network storage gives
READ_ATTEMPTS, PAUSE_SECONDS = 3, 0.5


class Stream:
    """Yields (position, resized uint8 picture). A broken file is named, skipped and kept in `skipped`."""

    def __init__(
        self,
        pictures: Sequence[Picture],
        preprocess: Preprocess,
        title: str = "Reading images",
        all_may_fail: bool = False,
    ) -> None:
        self.all_may_fail, self.decoders = all_may_fail, min(default_threads(), MOST_DECODERS)
        self.pictures, self.preprocess, self.title = pictures, preprocess, title
        self.skipped, self.warnings = list[str](), list[str]()

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        # Decoding and the model take turns with all the cores: run together, they stall the model's threads.
        chunks = (side_by_side(self.decode, chunk, self.decoders) for chunk in batched(self.pictures, CHUNK))
        return self.reported(chain.from_iterable(chunks))

    def reported(self, results: Iterator[tuple[Item | UnreadableImage, list[str]]]) -> Iterator[tuple[int, Item]]:
        """Takes a result and its warnings for each picture, and yields those that are no error."""
        unannounced: deque[UnreadableImage] = deque()  # held back, so that a wholly broken folder gets one message
        any_read = False
        for position in track(range(len(self.pictures)), self.title, "images"):
            result, warnings = next(results)
            self.warnings += warnings
            for warning in warnings if len(self.warnings) <= WARNINGS_SHOWN else ():
                notice(warning, always=True)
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
        if not any_read and not self.all_may_fail:
            count = len(self.skipped)
            raise TersaError(self.skipped[0] + (f" None of the {count} images can be read." if count > 1 else ""))

    def decode(self, picture: Picture, attempt: int = 1) -> tuple[np.ndarray | UnreadableImage, list[str]]:
        try:
            warnings = list[str]()
            return self.preprocess.read(picture, warnings.append), warnings
        except UnreadableImage as error:
            if attempt == READ_ATTEMPTS or getattr(error.__cause__, "errno", None) not in PASSING_ERRORS:
                return UnreadableImage(str(error)), []  # its traceback would keep the decoded picture in memory
        time.sleep(attempt * PAUSE_SECONDS)
        return self.decode(picture, attempt + 1)


def reading_notes(skipped: Sequence[str], warnings: Sequence[str]) -> list[str]:
    """Counts the images that were skipped or read in part."""
    notes = [f"Images skipped as unreadable: {len(skipped)}."] if skipped else []
    return notes + ([f"Images of which only the first page or frame was read: {len(warnings)}."] if warnings else [])


def picture_digest(picture: np.ndarray) -> str:
    """Hashes a picture's pixels, so that copies get the same digest."""
    return hashlib.sha256(picture.tobytes()).hexdigest()


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """No pool outlasts a yield. The collector may close a generator in any thread, where a join can deadlock."""
    if min(len(items), threads) <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yields lists of this size. The last may be shorter."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
