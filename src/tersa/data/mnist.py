"""Data sets in MNIST's IDX format, plain or gzipped."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from tersa.errors import TersaError, first_line

MAX_BYTES = 2_000_000_000
IMAGES = re.compile(r"(?P<set>(?!\.).*?)(?P<split>train|t10k|test)-images[-.]idx3-ubyte(\.gz)?")


def find_mnist(path: Path) -> dict[str, Path]:
    """The file of images for "train" and for "test", as far as they exist. torchvision keeps them in `raw`."""
    if path.is_file():
        return find_mnist(path.parent) if IMAGES.fullmatch(path.name) else {}
    candidates = sorted(
        file for pattern in ("*-ubyte*", "raw/*-ubyte*", "*/raw/*-ubyte*") for file in path.glob(pattern)
    )
    found = {file: match for file in candidates if file.is_file() and (match := IMAGES.fullmatch(file.name))}
    if len({(file.parent, match["set"]) for file, match in found.items()}) > 1:
        raise TersaError(
            f"{path} holds several MNIST-format data sets. Keep each in a folder of its own, and pass one."
        )
    return {"train" if match["split"] == "train" else "test": file for file, match in found.items()}


def read_mnist(images: Path) -> tuple[np.ndarray, np.ndarray]:
    """Reads (N, H, W) pictures and their (N,) labels."""
    stem = images.name.rpartition("-images")[0]
    names = (f"{stem}-labels{joint}idx1-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz"))
    labels_file = next((images.with_name(name) for name in names if images.with_name(name).is_file()), None)
    if labels_file is None:
        raise TersaError(f"{images} has no {stem}-labels-idx1-ubyte beside it.")
    pictures, labels = _read_idx(images, 3), _read_idx(labels_file, 1)
    if len(pictures) != len(labels):
        raise TersaError(f"{images} has {len(pictures)} images, but {labels_file.name} has {len(labels)} labels.")
    return pictures, labels


def _read_idx(path: Path, axes: int) -> np.ndarray:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            header = file.read(4 + 4 * axes)
            if header[:4] != bytes([0, 0, 8, axes]) or len(header) < 4 + 4 * axes:
                raise TersaError(f"{path} is not an IDX file of bytes. If it is compressed, end its name in .gz.")
            shape = np.frombuffer(header[4:], ">u4").tolist()
            if not 0 < math.prod(shape) <= MAX_BYTES:
                raise TersaError(f"{path} has the shape {shape}. It must hold from 1 to {MAX_BYTES:,} bytes.")
            content = file.read(math.prod(shape))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TersaError(f"{path} cannot be unpacked: {first_line(error)}. Download it again.") from error
    if len(content) < math.prod(shape):
        raise TersaError(f"{path} is cut short. Download it again.")
    return np.frombuffer(content, np.uint8).reshape(shape)
