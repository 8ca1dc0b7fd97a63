"""Resized pictures in a temporary file, so that memory does not grow with their number."""

import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np


class Spool:
    def __init__(self, size: tuple[int, int], bands: int = 3) -> None:
        self.shape, self.count = (*size, bands), 0
        self.file = tempfile.TemporaryFile()  # noqa: SIM115, as it lives as long as the spool
        weakref.finalize(self, self.file.close)

    def append(self, picture: np.ndarray) -> None:
        self.file.seek(self.count * picture.size)
        self.file.write(picture.tobytes())
        self.count += 1

    def read(self, index: int) -> np.ndarray:
        picture = np.empty(self.shape, np.uint8)
        self.file.seek(index * picture.size)
        self.file.readinto(picture.data)
        return picture


class Spooled(Sequence[np.ndarray]):
    """Some of a spool's pictures, read as they are asked for."""

    def __init__(self, spool: Spool, indices: Sequence[int]) -> None:
        self.spool, self.indices = spool, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self.indices[index]
        return Spooled(self.spool, chosen) if isinstance(index, slice) else self.spool.read(chosen)
