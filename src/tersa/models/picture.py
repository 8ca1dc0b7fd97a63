"""Any picture as a viewer shows it, in 8-bit RGB. Every job, and `Preprocess`, decodes through `decoded`."""

import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import IO, Any, Literal

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageSequence, PngImagePlugin

from tersa.errors import TersaError, UnreadableImage, first_line
from tersa.models.bit_depth import PixelRange, Strips, eight_bit_strips, strip_boxes
from tersa.resources import free_memory

Picture = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Warn = Callable[[str], object]
Transparency = Literal["white", "black", "ignored"]  # the colour to lay a picture on, or none

FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF"]
# Most are TIFF files inside, of which Pillow would read the small preview.
CAMERA_RAW = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2", ".raf", ".pef", ".srw"}
MAX_PIXELS = 160_000_000
DRAFT_MARGIN = 3  # reduced decoding leaves a JPEG at least this many times the model's size
DECODING_BYTES = 800_000_000  # over all threads; a picture that needs more is decoded alone
SMALL_BYTES = 50_000_000  # up to here the free memory is not looked up
# Pillow holds 4 bytes a pixel, and a conversion makes a second copy. These decoders hold two more of their own.
BYTES_PER_PIXEL, HUNGRY_FORMATS = 8, ("WEBP", "AVIF")

# Editors write megabytes of history into one chunk, for which Pillow would refuse the file. Its total limit stays.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

_room, _reserved = threading.Condition(), list[int]()
_reading = threading.Lock()
TURNS = {  # that make it upright, by EXIF's number
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@contextmanager
def decoded(
    picture: Picture,
    needed_side: int | None = None,
    pixel_range: PixelRange | None = None,
    transparency: Transparency = "white",
    warn: Warn = lambda _: None,
) -> Iterator[Image.Image]:
    """The picture counts against the memory bound until the block ends. A caller's own image is left unchanged.

    With a `needed_side`, a large JPEG is decoded at a fraction of its size. That is faster, and changes its pixels.
    """
    name = picture_name(picture, "The picture")
    if not isinstance(picture, str | os.PathLike | bytes | Image.Image | np.ndarray):
        raise TersaError(f"A picture must be a path, bytes, a PIL image or an array, not {type(picture).__name__}.")
    with ExitStack() as stack:
        with _explained(name):
            image = _opened(picture, stack)
            if not (whole := image.width * image.height):
                raise ValueError("it has no pixels")
            if image is not picture and (needed_side or whole > MAX_PIXELS):
                image.draft(None, (DRAFT_MARGIN * needed_side if needed_side else min(image.size) // 2,) * 2)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            # A phone's JPEG may hold a depth map or a preview as a second frame.
            if getattr(image, "is_animated", False) and image.format != "MPO" and image.tell() == 0:
                warn(f"{name} has several pages or frames, and only the first was read.")
            stack.enter_context(_memory(image, whole))
            rgb = _rgb(image, name, pixel_range, transparency)
            orientation = orientation_of(image)  # Pillow has turned a TIFF that it has loaded
            if rgb is not image and image is not picture:
                image.close()
            rgb = upright(rgb, orientation)
        yield rgb


def read_image(picture: Picture, needed_side: int | None = None, pixel_range: PixelRange | None = None) -> Image.Image:
    """Decodes a picture to upright RGB."""
    with decoded(picture, needed_side, pixel_range) as image:
        return image.copy() if image is picture else image


def decodes_smaller(picture: Picture, needed_side: int) -> bool:
    """Whether a readable picture is a JPEG so large that `decoded` would reduce it."""
    with _explained(picture_name(picture, "The picture")), ExitStack() as stack:
        image = _opened(picture, stack)
        whole = image.size
        if image is not picture:
            image.draft(None, (DRAFT_MARGIN * needed_side,) * 2)
        return image.size != whole


def bands(picture: Picture, count: int) -> list[Image.Image]:
    """Reads the layers of an array, or the bands of all of a file's pages, for a model that is not grey or RGB."""
    with _explained(picture_name(picture, "The picture")), ExitStack() as stack:
        if isinstance(picture, np.ndarray):
            found = [Image.fromarray(layer) for layer in np.moveaxis(np.atleast_3d(picture), -1, 0)]
        else:
            found = []
            for page in islice(ImageSequence.Iterator(_opened(picture, stack)), count + 1):
                if page.width * page.height * count > MAX_PIXELS:
                    raise Image.DecompressionBombError
                page.load()
                found += upright(page, orientation_of(page)).split()
        if len(found) != count or any(band.mode != "L" or band.size != found[0].size for band in found):
            raise ValueError(
                f"the model takes {count} bands of 8 bits and one size, and it has {len(found)} of mode {found[0].mode}"
            )
        return found


def in_three_colours(picture: np.ndarray) -> np.ndarray:
    """Gives an (H, W, bands) picture three bands, so that it can be shown."""
    return picture[..., np.arange(3) % picture.shape[-1]]


def picture_name(picture: Picture, unnamed: str) -> str:
    """Returns the name of a picture's file, or else `unnamed`."""
    return (
        os.fsdecode(picture if isinstance(picture, str | os.PathLike) else getattr(picture, "filename", "")) or unnamed
    )


def upright_size(picture: Picture) -> tuple[tuple[int, int], int]:
    """A readable picture's (width, height) as a viewer shows it, and the EXIF orientation that makes it so."""
    with ExitStack() as stack:
        image = _opened(picture, stack)
        orientation = orientation_of(image)
        turned = orientation in (5, 6, 7, 8) and image.format != "TIFF"  # Pillow states a TIFF's size upright
        return (image.height, image.width) if turned else image.size, orientation


def _opened(picture: Any, stack: ExitStack) -> Image.Image:
    if picture_name(picture, "")[-4:].lower() in CAMERA_RAW:
        raise ValueError("it is a camera's raw file. Export it as JPEG or TIFF")
    if isinstance(picture, np.ndarray):
        if picture.ndim not in (2, 3) or (picture.ndim == 3 and (picture.dtype != np.uint8 or picture.shape[2] > 4)):
            raise ValueError(f"an array must be (height, width), or (height, width, 3) of uint8, not {picture.shape}")
        return Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
    if isinstance(picture, Image.Image):
        # One that is not yet decoded is read as its file would be: a JPEG at the same scale, and in all its bits.
        waiting = isinstance(picture, ImageFile.ImageFile) and picture.tile and picture.format in (*FORMATS, "MPO")
        if not (waiting and (file := getattr(picture, "fp", None)) and picture.tell() == 0):
            return picture
        with _reading:
            file.seek(0)
            picture = file.read()
    file = io.BytesIO(picture) if isinstance(picture, bytes) else stack.enter_context(open(picture, "rb"))  # noqa: PTH123, SIM115
    try:
        return Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError as error:
        with suppress(Image.UnidentifiedImageError):
            return _large_jpeg(file)
        raise error


def _large_jpeg(file: IO[bytes]) -> Image.Image:
    """Pillow counts all of its pixels, though we decode a quarter. It has no limit for one call alone."""
    with _reading:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, 4 * MAX_PIXELS
        try:
            return Image.open(file, formats=["JPEG"])
        finally:
            Image.MAX_IMAGE_PIXELS = usual


@contextmanager
def _memory(image: Image.Image, whole_pixels: int) -> Iterator[None]:
    """Linux grants memory that it lacks, and kills the process once that is used, so this asks first."""
    needed = BYTES_PER_PIXEL * image.width * image.height * (2 if image.format in HUNGRY_FORMATS else 1)
    if image.info.get("progressive"):  # at any scale, such a JPEG holds every coefficient, in two bytes
        needed += 2 * len(image.getbands()) * whole_pixels

    def fits() -> bool:
        return needed <= SMALL_BYTES or sum(_reserved) + needed <= free_memory()

    with _room:
        _room.wait_for(lambda: not _reserved or (sum(_reserved) + needed <= DECODING_BYTES and fits()))
        if not _reserved and not fits():
            raise MemoryError
        _reserved.append(needed)
    try:
        yield
    finally:
        with _room:
            _reserved.remove(needed)
            _room.notify_all()


def _rgb(image: Image.Image, name: str, pixel_range: PixelRange | None, transparency: Transparency) -> Image.Image:
    if (strips := eight_bit_strips(image, name, pixel_range)) is None:
        image.load()
        if image.mode == "RGB" and not image.has_transparency_data:
            return image
        strips = Strips(image.size, image.crop)
    rgb = Image.new("RGB", strips.size)
    for box in strip_boxes(strips.size):
        if (strip := strips.read(box)).mode == "CMYK" and (profile := image.info.get("icc_profile")):
            with suppress(ImageCms.PyCMSError, OSError):  # a damaged profile, or one left over from RGB
                standard = ImageCms.createProfile("sRGB")
                strip = ImageCms.profileToProfile(strip, io.BytesIO(profile), standard, outputMode="RGB") or strip
        elif strip.has_transparency_data:
            strip = strip.convert("RGBA")
            if transparency != "ignored":
                strip = Image.alpha_composite(Image.new("RGBA", strip.size, transparency), strip)
        rgb.paste(strip.convert("RGB"), box)
    return rgb


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except TersaError:
        raise
    except MemoryError as error:
        raise UnreadableImage(f"{name} is too large for the memory that is free. Scale it down first.") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down first.") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"{name} is not a readable {', '.join(FORMATS)} image.") from error
    except Exception as error:  # each decoder has errors of its own
        raise UnreadableImage(f"{name} cannot be read: {first_line(error)}.") from error


def orientation_of(image: Image.Image) -> int:
    """1 if it is upright, or if its metadata cannot be read."""
    with suppress(Exception):
        if (stated := image.getexif().get(ExifTags.Base.Orientation)) in TURNS:
            return int(stated)
    return 1


def upright(image: Image.Image, orientation: int) -> Image.Image:
    """Turns a picture as its EXIF orientation asks."""
    return image.transpose(TURNS[orientation]) if orientation in TURNS else image
