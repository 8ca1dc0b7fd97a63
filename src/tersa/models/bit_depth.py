"""Pictures of more than 8 bits. Their files seldom say which value is white, and Pillow clips or truncates them."""

import io
import math
import re
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from tersa.errors import TersaError, UnreadableImage

PixelRange = tuple[float, float]  # the values of black and of white
Box = tuple[int, int, int, int]

STRIP_PIXELS = 2**22
WHITE_IS_ZERO, IN_PLANES = 0, 2  # values of TIFF's tags
OVERSHOOT = 0.05  # past black or white, as resampling leaves in a float image
DIMMEST = 0.25  # a picture that is nowhere brighter may as well have two bits fewer
DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")  # Pillow's raw modes that keep only the high byte


def read_pixel_range(given: str | float | Sequence[float] | None) -> PixelRange | None:
    """Reads black and white from 4095, "4095", "-1000,400" or a pair."""
    if given is None:
        return None
    try:
        parts = given.split(",") if isinstance(given, str) else [given] if isinstance(given, Real) else given
        black, white = [0.0] * (len(parts) == 1) + [float(part) for part in parts]  # type: ignore[arg-type, union-attr]
    except (ValueError, TypeError):
        black = white = math.nan
    if not -math.inf < black < white < math.inf:
        raise TersaError(
            f"pixel-range is the value of white, or of black and white, as in 4095 or -1000,400; not {given}."
        )
    return black, white


class Strips(NamedTuple):
    """A picture that is converted a few rows at a time, so that only its decoded form and the result are held whole."""

    size: tuple[int, int]
    read: Callable[[Box], Any]


def strip_boxes(size: tuple[int, int]) -> list[Box]:
    """Cuts a picture of this size into strips of whole rows."""
    (width, height), rows = size, max(STRIP_PIXELS // size[0], 1)
    return [(0, top, width, min(top + rows, height)) for top in range(0, height, rows)]


def eight_bit_strips(image: Image.Image, name: str, stated: PixelRange | None) -> Strips | None:
    """Converts a deep picture that is not yet loaded. For one that has 8 bits already, it returns None."""
    if (levels := _levels(image)) is None:
        return None
    has_alpha, boxes = image.mode == "RGBA", strip_boxes(levels.size)

    def colours(box: Box) -> np.ndarray:
        return levels.read(box)[..., : 3 if has_alpha else None]

    extremes = np.array([(strip.min(), strip.max()) for strip in map(colours, boxes)])
    if not np.isfinite(extremes).all():
        raise UnreadableImage(f"{name} has pixels that are NaN or infinite. Replace them with numbers.")
    black, white = stated or _assumed_range(image, float(extremes.min()), float(extremes.max()), name)
    if stated and np.mean([(colours(box) > white).mean() for box in boxes]) > 0.5:
        raise UnreadableImage(f"Most of {name} is brighter than {white:g}, which is white. Check --pixel-range.")
    if _tag(image, ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO:  # Pillow inverts only 8 bits
        black, white = white, black
    mode = image.mode if image.mode in ("RGB", "RGBA", "CMYK") else "L"

    def converted(box: Box) -> Image.Image:
        values = levels.read(box)
        scaled = (values - black) * (255 / (white - black))
        if has_alpha:
            scaled[..., 3] = values[..., 3] / 257  # opacity always has the full range
        return Image.frombytes(mode, values.shape[1::-1], scaled.round().clip(0, 255).astype(np.uint8).tobytes())

    return Strips(levels.size, converted)


def _levels(image: Any) -> Strips | None:
    """In float32."""
    if _misread_by_pillow(image):
        import tifffile  # a server needs it only for such files

        image.fp.seek(0)
        page = tifffile.TiffFile(image.fp).pages.first
        samples = np.moveaxis(page.asarray(maxworkers=1).reshape(page.shaped)[:, 0], 0, -1)
        samples = samples.reshape(*samples.shape[:2], -1)[..., : len(image.getbands())]
        return Strips(samples.shape[1::-1], lambda box: samples[box[1] : box[3]].astype(np.float32))
    if image.mode.startswith(("I", "F")):
        return Strips(image.size, lambda box: np.asarray(image.crop(box), np.float32))
    low_bytes = _low_bytes(image)
    return Strips(image.size, _joined(image, low_bytes)) if low_bytes else None


def _misread_by_pillow(image: Any) -> bool:
    """A deep TIFF that is stored in planes, or whose signed or float samples are big-endian and compressed."""
    if not getattr(image, "tile", None) or max(_tag(image, ExifTags.Base.BitsPerSample) or [8]) <= 8:
        return False
    swapped = image.mode in ("I", "F") and image.tag_v2.prefix == b"MM" and image.info["compression"] != "raw"
    return swapped or _tag(image, ExifTags.Base.PlanarConfiguration) == IN_PLANES


def _tag(image: Image.Image, number: int) -> Any:
    """Of a TIFF."""
    return getattr(image, "tag_v2", {}).get(number)


def _assumed_range(image: Image.Image, darkest: float, brightest: float, name: str) -> PixelRange:
    whites = {"F": [1, 255, 65535], "I": [1, 255, 65535]}.get(image.mode, [65535])
    if _tag(image, ExifTags.Base.BitsPerSample) == (12,):
        return 0, 4095
    white = next((white for white in whites if brightest <= white * (1 + OVERSHOOT)), None)
    found = f"{name} has values from {darkest:g} to {brightest:g}"
    if white is None or darkest < -OVERSHOOT * white:
        raise UnreadableImage(
            f"{found}, which fit no usual range. State black and white, as in --pixel-range=-1000,400."
        )
    if white > 1 and 0 < brightest < DIMMEST * white:
        fewer = next(2**bits - 1 for bits in (1, 2, 4, 8, 10, 12, 14) if brightest < 2**bits)
        raise UnreadableImage(
            f"{found}. It is either nearly black with {white.bit_length()} bits, or has "
            f"{fewer.bit_length()} bits or so. State the value of white: --pixel-range {white} or {fewer}."
        )
    return 0, white


def _low_bytes(image: Any) -> Image.Image | None:
    """Of 16-bit colour: the same file, opened to be read in the other byte order."""

    def swapped(tile: Any) -> Any:
        mode, *rest = (tile.args,) if isinstance(tile.args, str) else tile.args or ("",)
        if not (match := DEEP_COLOUR.fullmatch(str(mode))):
            return None
        # Grey with alpha has no second order, but its four bytes can be read as four channels.
        other = "RGBA" if match[1] == "LA" else f"{match[1]};16{'L' if match[2] == 'B' else 'B'}"
        return tile._replace(args=(other, *rest))

    tiles = [swapped(tile) for tile in getattr(image, "tile", [])]
    if not (tiles and all(tiles)):
        return None
    image.fp.seek(0)
    twin = Image.open(io.BytesIO(image.fp.read()), formats=[image.format])
    twin.tile, twin.info["grey"] = tiles, "LA;" in str(image.tile[0].args)
    return twin


def _joined(high: Image.Image, low: Image.Image) -> Callable[[Box], np.ndarray]:
    channels = [1, 1, 1, 3] if low.info["grey"] else slice(None)
    return lambda box: np.asarray(high.crop(box), np.float32) * 256 + np.asarray(low.crop(box))[..., channels]
