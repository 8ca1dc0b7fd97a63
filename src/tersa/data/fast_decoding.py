"""Ways to read a JPEG faster than the original's library does. They change its pixels, so they are certified."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tersa.data.stream import CHUNK, Stream, batched
from tersa.models.picture import Picture
from tersa.models.preprocess import Preprocess
from tersa.progress import track


class FastDecoding:
    field: ClassVar[str]  # of a `Preprocess`, which turns it on
    title: ClassVar[str]  # in reports
    in_preprocess: ClassVar[bool] = True  # whether `model.preprocess` has it too, and not only Tersa's commands

    def turned_on(self, preprocess: Preprocess) -> Preprocess:
        return preprocess.model_copy(update={self.field: True})

    def pictures(self, readable: Sequence[Picture], preprocess: Preprocess) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the place of each picture that it applies to, and what `preprocess.read` would then give."""
        raise NotImplementedError


class ReducedDecoding(FastDecoding):
    field, title = "reduced_decoding", "Reduced JPEG decoding"

    def pictures(self, readable: Sequence[Picture], preprocess: Preprocess) -> Iterator[tuple[int, np.ndarray]]:
        if large := [row for row, picture in enumerate(readable) if preprocess.could_reduce(picture)]:
            files, title = [readable[row] for row in large], "Reading large JPEGs at a reduced size"
            for position, picture in Stream(files, self.turned_on(preprocess), title):
                yield large[position], picture


@dataclass(frozen=True)
class DeviceDecoding(FastDecoding):
    field, title, in_preprocess = "device_decoding", "JPEG decoding on the GPU", False

    device: str

    def pictures(self, readable: Sequence[Picture], preprocess: Preprocess) -> Iterator[tuple[int, np.ndarray]]:
        from tersa.data.device_decoder import DeviceDecoder  # a server for a CPU has no torch

        decoder = DeviceDecoder(self.turned_on(preprocess), self.device)
        for rows in track([*batched(range(len(readable)), CHUNK)], "Decoding JPEGs on the GPU"):
            for place, picture in decoder.jpegs([readable[row] for row in rows]).items():
                yield rows[place], picture.cpu().numpy()
