"""Resized pictures in a temporary file, so that memory does not grow with their number."""

import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np


class Spool(Sequence[np.ndarray]):
    def __init__(self, size: tuple[int, int], bands: int = 3) -> None:
        self.shape, self.length = (*size, bands), 0
        self.file = tempfile.TemporaryFile()  # noqa: SIM115, as it lives as long as the spool
        weakref.finalize(self, self.file.raw.close)  # which writes nothing, as the disk may be full

    def append(self, picture: np.ndarray) -> None:
        self.file.seek(self.length * picture.size)
        self.file.write(picture.tobytes())
        self.file.flush()
        self.length += 1

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        picture = np.empty(self.shape, np.uint8)
        self.file.seek(range(self.length)[index] * picture.size)  # past the end, the range raises IndexError
        self.file.readinto(picture.data)
        return picture
