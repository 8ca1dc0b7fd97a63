"""Pictures of more than 8 bits. Their files seldom say which value is white, and Pillow clips or truncates them."""

import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from tersa.errors import TersaError, UnreadableImage

PixelRange = tuple[float, float]  # the values of black and of white
Box = tuple[int, int, int, int]

OVERSHOOT = 0.05  # past black or white, as resampling leaves in a float image
DIMMEST = 0.25  # a picture that is nowhere brighter may as well have two bits fewer
DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")  # Pillow's raw modes that keep only the high byte


def read_pixel_range(given: str | float | Sequence[float] | None) -> PixelRange | None:
    """From 4095, "4095", "-1000,400" or a pair."""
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


def eight_bit_strips(
    image: Image.Image, boxes: list[Box], name: str, stated: PixelRange | None
) -> Iterator[Image.Image] | None:
    """None for a picture that has 8 bits already. Call it before the picture is loaded."""
    if image.mode.startswith(("I", "F")):
        levels, colours = lambda box: np.asarray(image.crop(box), np.float32), slice(None)
    elif low_bytes := _low_bytes(image):
        levels, colours = _joined(image, low_bytes), slice(3)
    else:
        return None
    extremes = np.array([(strip.min(), strip.max()) for strip in (levels(box)[..., colours] for box in boxes)])
    if not np.isfinite(extremes).all():
        raise UnreadableImage(f"{name} has pixels that are NaN or infinite. Replace them with numbers.")
    black, white = stated or _assumed_range(image, float(extremes.min()), float(extremes.max()), name)
    if stated and np.mean([(levels(box)[..., colours] > white).mean() for box in boxes]) > 0.5:
        raise UnreadableImage(f"Most of {name} is brighter than {white:g}, which is white. Check --pixel-range.")

    def converted(box: Box) -> Image.Image:
        values = levels(box)
        scaled = (values - black) * (255 / (white - black))
        if values.ndim == 3:
            scaled[..., 3:] = values[..., 3:] / 257  # opacity always has the full range
        return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))

    return map(converted, boxes)


def _assumed_range(image: Image.Image, darkest: float, brightest: float, name: str) -> PixelRange:
    whites = {"F": [1, 255, 65535], "I": [1, 255, 65535]}.get(image.mode, [65535])
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,):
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
