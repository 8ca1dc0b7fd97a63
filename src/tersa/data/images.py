"""Finding pictures."""

import os
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from tersa.errors import TersaError
from tersa.models.picture import CAMERA_RAW, FORMATS, Picture

READABLE = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"}
# The others are listed so that they are named as unreadable, and not passed over in silence.
SUFFIXES = (
    READABLE | CAMERA_RAW | {".heic", ".heif", ".hif", ".jxl", ".jp2", ".psd", ".dcm", ".exr", ".ppm", ".pgm", ".tga"}
)
CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}
MAX_DEPTH = 64
MAX_FILES = 5_000_000

Pictures = Picture | Iterable[Picture]


def given_pictures(given: Pictures) -> list[Path | bytes | Image.Image | np.ndarray]:
    """One or several, as a list. An array of four axes is a batch."""
    one_array = isinstance(given, np.ndarray) and given.dtype.kind not in "UO" and given.ndim < 4
    single = one_array or isinstance(given, str | bytes) or not isinstance(given, Iterable)
    pictures: list = [given] if single else list(given)  # type: ignore[arg-type]
    for picture in pictures:
        if not isinstance(picture, str | os.PathLike | bytes | Image.Image | np.ndarray):
            raise TersaError(f"Images must be paths, bytes, PIL images or arrays, not {type(picture).__name__}.")
    return [Path(picture) if isinstance(picture, str | os.PathLike) else picture for picture in pictures]


def listed_pictures(images: Pictures) -> list[tuple[Picture, Path]]:
    """Lists the pictures, with the folders opened. Each has a relative name, as for a copy of it."""
    listed = list[tuple[Picture, Path]]()
    for given in given_pictures(images):
        if isinstance(given, Path) and given.is_file():
            listed.append((given, Path(given.name)))
        elif isinstance(given, Path):
            listed += [(file, file.relative_to(given)) for file in find_images(given)]
        else:
            listed.append((given, Path(f"image {len(listed)}.png")))
    return listed


def find_images(path: Path) -> list[Path]:
    """The file itself, or the pictures at any depth under a folder, in a stable order."""
    return [path] if path.is_file() else only_images(path, find_files(path, SUFFIXES))


def only_images(folder: Path, files: Iterable[Path]) -> list[Path]:
    """Picks the images among a folder's files, and refuses a folder with none."""
    if not (images := [file for file in files if file.suffix.lower() in SUFFIXES]):
        raise TersaError(f"{folder} holds no images. Tersa reads {', '.join(FORMATS)} files, at any depth.")
    return images


def without_unreadable_twins(images: Sequence[Path]) -> list[Path]:
    """A label for IMG_1 means IMG_1.jpg, and not the IMG_1.dng that the camera saved beside it."""
    if not (others := {image.with_suffix("") for image in images if image.suffix.lower() not in READABLE}):
        return list(images)
    twins = others & {image.with_suffix("") for image in images if image.suffix.lower() in READABLE}
    return [image for image in images if image.suffix.lower() in READABLE or image.with_suffix("") not in twins]


def find_files(folder: Path, suffixes: Container[str]) -> list[Path]:
    """Lists the files with these endings at any depth, in a stable order."""
    if not folder.is_dir():
        raise TersaError(f"{folder} does not exist. Pass a folder of images.")
    files = list(islice(_walk(folder, (), suffixes), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise TersaError(f"{folder} holds more than {MAX_FILES:,} images or label files. Pass one of its subfolders.")
    return files


def _walk(folder: Path, above: tuple[Path, ...], suffixes: Container[str]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # a link back to a parent
        return
    if len(above) > MAX_DEPTH:
        raise TersaError(f"{folder} is nested more than {MAX_DEPTH} folders deep. Pass a folder nearer the images.")
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in CLUTTER:
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, (*above, real), suffixes)
        elif Path(entry.name).suffix.lower() in suffixes and (entry.is_file() or entry.is_symlink()):
            yield folder / entry.name
