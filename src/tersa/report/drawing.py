"""Answers drawn on the image."""

import colorsys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tersa.data.boxes.found import Found

MASK_OPACITY = 110  # of 255
LONGEST_NAME, MOST_NAMES = 40, 10


def draw_found(image: Image.Image, found: Found, labels: Sequence[str]) -> None:
    """Draws a detector's masks, boxes and labels."""
    for label, mask in zip(found.labels, found.decoded_masks(), strict=False):
        image.paste(_colour(label), mask=Image.fromarray(mask.view("uint8") * MASK_OPACITY))
    pen = ImageDraw.Draw(image)
    for box, score, label in zip(found.boxes[::-1], found.scores[::-1], found.labels[::-1], strict=True):
        pen.rectangle(box.tolist(), outline=_colour(label), width=max(max(image.size) // 320, 1))
        draw_caption(image, labels[label], score, label, (box[0], box[1]))


def draw_classes(image: Image.Image, mask: np.ndarray, labels: Sequence[str]) -> None:
    """Tints each pixel by its class, and names the largest classes."""
    image.paste(_tinted(image, mask))
    counts, top = np.bincount(mask.ravel()), 0.0
    for label in np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), MOST_NAMES)]:
        top = draw_caption(image, labels[label], None, label, (0, top))


def mask_changes(picture: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Shows the picture under each mask, and then dimmed, with the pixels that differ in white."""
    image = Image.fromarray(picture)
    masks = [np.asarray(Image.fromarray(mask).resize(image.size, Image.Resampling.NEAREST)) for mask in (before, after)]
    differences = np.where((masks[0] != masks[1])[..., None], 255, picture // 3).astype(np.uint8)
    return np.concatenate([*(np.asarray(_tinted(image, mask)) for mask in masks), differences], 1)


def class_colours(count: int) -> np.ndarray:
    """Returns a colour for each class, as (count, 3) uint8."""
    return np.array([_colour(label) for label in range(count)], np.uint8)


def _tinted(image: Image.Image, mask: np.ndarray) -> Image.Image:
    return Image.blend(image, Image.fromarray(class_colours(int(mask.max()) + 1)[mask]), MASK_OPACITY / 255)


def draw_caption(
    image: Image.Image, name: str, score: float | None, label: int, corner: tuple[float, float] = (0, 0)
) -> float:
    """Returns where its lower edge lies."""
    name, file = drawable(" ".join(name.split())[:LONGEST_NAME], f"class {label}")
    pen, size = ImageDraw.Draw(image), max(max(image.size) // 50, 10)
    font = ImageFont.truetype(file, size) if file else ImageFont.load_default(size)
    text = f" {name} " if score is None else f" {name} {score:.2f} "
    _, _, width, height = pen.textbbox((0, 0), text, font)
    left, top = max(min(corner[0], image.width - width), 0), max(min(corner[1], image.height - height - 2), 0)
    pen.rectangle((left, top, left + width, top + height + 2), fill=_colour(label))
    pen.text((left, top), text, "white", font)
    return top + height + 3


def _colour(label: int) -> tuple[int, int, int]:
    """Steps of the golden ratio keep any number of hues apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.6 + 0.618 * label) % 1, 0.9, 0.7)
    return round(255 * red), round(255 * green), round(255 * blue)


@cache
def font_for(text: str) -> str | None:
    """The file of a font on this machine that has every character, with Matplotlib's own first."""
    from matplotlib import font_manager  # slow to import, and plain letters need none

    wanted = {ord(character) for character in text if not character.isspace()}
    others = sorted(font.fname for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name)
    files: list[Any] = [font_manager.findfont("DejaVu Sans"), *others]
    return next((str(file) for file in files if all(map(font_manager.get_font(file).get_char_index, wanted))), None)


def drawable(text: str, stand_in: str) -> tuple[str, str | None]:
    """The text and its font, which is None for the default one. If no font has the text, the stand-in is drawn."""
    if text.isascii():
        return text, None
    font = font_for(text)
    return (text, font) if font else (stand_in, None)
