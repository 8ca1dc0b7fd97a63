"""Finding and decoding pictures."""

import io
import os
from collections.abc import Container, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from tersa.errors import TersaError, first_line

# HEIC is listed so that a phone's photos are reported as unreadable, and not passed over in silence.
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".heic"}
FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF"]
CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}
MAX_PIXELS = 160_000_000
MAX_DEPTH = 64
MAX_FILES = 5_000_000
DRAFT_MARGIN = 3  # a large JPEG is decoded at a fraction of its size, but never under this many times the model's


class UnreadableImage(TersaError):
    """One file is of no use. A run over many names it and goes on."""


def find_images(path: Path) -> list[Path]:
    """The file itself, or the pictures at any depth under a folder, in a stable order."""
    if path.is_file():
        return [path]
    if not (files := find_files(path, SUFFIXES)):
        raise TersaError(f"{path} holds no images. Tersa reads {', '.join(FORMATS)} files, at any depth.")
    return files


def find_files(folder: Path, suffixes: Container[str]) -> list[Path]:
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


def read_image(path: Path, needed_side: int | None = None) -> Image.Image:
    """The picture as a viewer shows it, in 8-bit RGB."""
    too_large = f"{path} has more than {MAX_PIXELS:,} pixels. Scale it down first."
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImage(too_large)
            if needed_side:
                image.draft(None, (DRAFT_MARGIN * needed_side,) * 2)
            return to_rgb(image)
    except UnreadableImage:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"{path} is not a readable {', '.join(FORMATS)} image.") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, ImageCms.PyCMSError) as error:
        raise UnreadableImage(f"{path} cannot be read: {first_line(error)}.") from error


def upright_size(path: Path) -> tuple[tuple[int, int], int]:
    """A readable picture's (width, height) as a viewer shows it, and the EXIF orientation that makes it so."""
    with Image.open(path, formats=FORMATS) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        turned = orientation in (5, 6, 7, 8) and image.format != "TIFF"  # Pillow states a TIFF's size upright
        return (image.height, image.width) if turned else image.size, orientation


def to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255.
        levels = np.asarray(image, np.float32)
        white = 65535 if image.mode.startswith("I;16") or levels.max() > 255 else 255 if levels.max() > 1 else 1
        image = Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
            or image
        )
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
