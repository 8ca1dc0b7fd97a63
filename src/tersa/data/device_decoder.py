"""`Preprocess` on a GPU. It takes the ordinary JPEGs, and leaves every other picture, and every error, to Pillow."""

import io
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg

from tersa.models.picture import Picture, orientation_of
from tersa.models.preprocess import LUMA, STRIP, Preprocess

PIXELS_AT_ONCE, MOST_BYTES = 32_000_000, 50_000_000  # a larger picture, or file, goes to Pillow
MOST_SHRINKING = 32  # of a side; beyond it, the kernel that resizes runs out of shared memory
KERNELS = "bilinear", "bicubic"  # that torch computes as Pillow does
START_OF_SCAN, TABLES, END_OF_IMAGE = 0xDA, (0xC4, 0xDB), b"\xff\xd9"
MOST_PADDING = 64  # bytes after that end
# By EXIF's number: whether rows and columns swap, and the axes that are then reversed.
TURNS = {2: (0, [3]), 3: (0, [2, 3]), 4: (0, [2]), 5: (1, []), 6: (1, [3]), 7: (1, [2, 3]), 8: (1, [2])}

_decoding = threading.Lock()
warnings.filterwarnings("ignore", "The image decoding and encoding capabilities of TorchVision", DeprecationWarning)


class Jpeg(NamedTuple):
    place: int
    content: Tensor
    size: tuple[int, int]  # upright, as a height and a width
    orientation: int


class DeviceDecoder:
    """Any number of threads may call it."""

    def __init__(self, preprocess: Preprocess, device: str) -> None:
        self.preprocess, self.device = preprocess, torch.device(device)
        is_plain = not (preprocess.in_bands or preprocess.letterbox or preprocess.free_size)
        resizes = preprocess.antialias and preprocess.interpolation in KERNELS
        self.decodes = preprocess.device_decoding and is_plain and resizes
        self.mean, self.std = (255 * self._per_channel(values) for values in (preprocess.mean, preprocess.std))
        self.luma = self._per_channel(LUMA.tolist())

    def _per_channel(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, device=self.device)[:, None, None]

    def jpegs(self, pictures: Sequence[Picture]) -> dict[int, Tensor]:
        """What `Preprocess.read` gives, on the device, by the place of each picture that it takes."""
        fitted = dict[int, Tensor]()
        for some in self._chunks(pictures if self.decodes else []):
            with _alone(self.device):
                fitted |= self._fitted(some)
        return fitted

    def normalize(self, pictures: Sequence[Tensor | np.ndarray]) -> Tensor:
        """As `Preprocess.normalize`. Those that Pillow has read go to the device in one copy."""
        arrays = [one for one in pictures if isinstance(one, np.ndarray)]
        copied = iter(torch.from_numpy(np.stack(arrays)).to(self.device) if arrays else ())
        pixels = torch.stack([one if isinstance(one, Tensor) else next(copied) for one in pictures]).permute(0, 3, 1, 2)
        if len(self.mean) == 1:
            pixels = (pixels * self.luma).sum(1, keepdim=True).round()
        return ((pixels.flip(1) if self.preprocess.bgr else pixels) - self.mean) / self.std

    def _chunks(self, pictures: Sequence[Picture]) -> Iterator[list[Jpeg]]:
        chunk, pixels = list[Jpeg](), 0
        for jpeg in filter(None, map(self._ordinary, range(len(pictures)), pictures)):
            if (pixels := pixels + jpeg.size[0] * jpeg.size[1]) > PIXELS_AT_ONCE:
                yield chunk
                chunk, pixels = [], jpeg.size[0] * jpeg.size[1]
            chunk.append(jpeg)
        yield from filter(None, [chunk])

    def _ordinary(self, place: int, picture: Picture) -> Jpeg | None:
        """The JPEG, if it is whole, grey or YCbCr, and of a size that the device takes."""
        try:
            size, orientation = _described(_header(content := _content(picture)))
        except Exception:  # Pillow will read it, or say what is wrong
            return None
        if content.rfind(END_OF_IMAGE, -MOST_PADDING) < 0 or not self._can_fit(*size):
            return None
        return Jpeg(place, torch.frombuffer(content, dtype=torch.uint8), size, orientation)

    def _can_fit(self, height: int, width: int) -> bool:
        (rows, columns), offsets = self.preprocess.placement(height, width)
        is_strip = rows * columns > STRIP * self.preprocess.crop[0] * self.preprocess.crop[1]
        is_large = height * width > PIXELS_AT_ONCE or max(height / rows, width / columns) > MOST_SHRINKING
        return min(offsets) >= 0 and not (is_strip or is_large)

    def _fitted(self, jpegs: list[Jpeg]) -> dict[int, Tensor]:
        alike = defaultdict[tuple[tuple[int, int], int], dict[int, Tensor]](dict)
        for jpeg, image in self._decoded(jpegs):
            alike[jpeg.size, jpeg.orientation][jpeg.place] = image
        fitted = dict[int, Tensor]()
        for (_, orientation), images in alike.items():
            fitted.update(zip(images, self._fit(torch.stack([*images.values()]), orientation), strict=True))
        return fitted

    def _decoded(self, jpegs: list[Jpeg]) -> list[tuple[Jpeg, Tensor]]:
        """Those that the decoder refuses are left out."""
        try:
            images = decode_jpeg([jpeg.content for jpeg in jpegs], ImageReadMode.RGB, self.device)
        except RuntimeError:
            return [pair for jpeg in jpegs for pair in self._decoded([jpeg])] if len(jpegs) > 1 else []
        return list(zip(jpegs, images, strict=True))

    def _fit(self, images: Tensor, orientation: int) -> Tensor:
        """From (B, 3, H, W) to (B, rows, columns, 3), both of uint8."""
        if orientation in TURNS:
            swaps, reversed_axes = TURNS[orientation]
            images = (images.mT if swaps else images).flip(reversed_axes)
        (height, width), (top, left) = self.preprocess.placement(*images.shape[2:])
        (rows, columns), mode = self.preprocess.crop, self.preprocess.interpolation
        for size in (images.shape[2], width), (height, width):  # Pillow rounds after each axis
            images = (F.interpolate(images.float(), size, mode=mode, antialias=True) + 0.5).clamp(0, 255).byte()
        return images[..., top : top + rows, left : left + columns].permute(0, 2, 3, 1)


@contextmanager
def _alone(device: torch.device) -> Iterator[None]:
    """On a stream with no work pending, as nvJPEG writes to memory without waiting (torchvision #9606)."""
    if device.type != "cuda":
        yield
        return
    with _decoding, torch.cuda.stream(stream := _decoding_stream(device)):
        yield
        stream.synchronize()


@cache
def _decoding_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch has only a few, and hands them out in turn."""
    return torch.cuda.Stream(device)


def _content(picture: Picture) -> bytearray:
    """A file's bytes, unless it is huge. These system calls are a good part of the time that a small JPEG takes."""
    if not isinstance(picture, str | os.PathLike):
        return bytearray(picture if isinstance(picture, bytes) else b"")
    with io.FileIO(picture) as file:
        content = bytearray(size if (size := os.fstat(file.fileno()).st_size) <= MOST_BYTES else 0)
        file.readinto(content)
    return content


def _header(content: bytearray) -> bytes:
    """A JPEG up to its scan, without its tables. Like files have the same, so Pillow seldom has to parse one."""
    kept, start = content[:2], 2
    while content[start] == 0xFF and (marker := content[start + 1]) != START_OF_SCAN:
        end = start + 2 + 256 * content[start + 2] + content[start + 3]
        kept += b"" if marker in TABLES else content[start:end]
        start = end
    return bytes(kept + content[start : start + 2] + b"\0\2")


@lru_cache(64)  # a phone's header can hold megabytes
def _described(header: bytes) -> tuple[tuple[int, int], int]:
    """The upright height and width, and EXIF's orientation."""
    image = JpegImageFile(io.BytesIO(header))
    if image.mode not in ("L", "RGB") or image.info.get("adobe_transform", 1) != 1:
        raise ValueError("it is neither grey nor YCbCr")
    swaps, _ = TURNS.get(orientation := orientation_of(image), (False, []))
    return image.size if swaps else image.size[::-1], orientation
