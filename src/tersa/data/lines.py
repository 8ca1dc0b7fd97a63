"""Short lines of a text, rendered as if they were printed and scanned."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from tersa.data.text import read_pieces

LINE = re.compile(r"\b[A-Za-z0-9]+(?: [A-Za-z0-9]+){2}\b")
SHORTEST, LONGEST = 12, 22  # characters
SPACING = 10  # one line in this many is taken, so that they come from many sentences
FONTS = "DejaVuSans", "DejaVuSerif", "DejaVuSansMono", "STIXGeneral"  # Matplotlib brings these to every machine
MARGIN = 6


def read_lines(files: Sequence[Path], count: int) -> list[str]:
    """Picks up to `count` lines, of three words each."""
    found = (match[0] for file in files for piece in read_pieces(file) for match in LINE.finditer(piece))
    return list(islice((line for line in found if SHORTEST <= len(line) <= LONGEST), 0, count * SPACING, SPACING))


def font_file(name: str) -> Path:
    """Finds one of Matplotlib's fonts."""
    return Path(get_data_path(), "fonts/ttf", f"{name}.ttf")


def render(line: str) -> Image.Image:
    """The line itself seeds its font, size, blur and noise."""
    random = np.random.default_rng(list(line.encode()))
    font = ImageFont.truetype(font_file(random.choice(FONTS)), int(random.integers(22, 36)))
    left, top, right, bottom = map(int, font.getbbox(line))
    page = Image.new("L", (right - left + 2 * MARGIN, bottom - top + 2 * MARGIN), 240)
    ImageDraw.Draw(page).text((MARGIN - left, MARGIN - top), line, 20, font)
    blurred = np.asarray(page.filter(ImageFilter.GaussianBlur(random.uniform(0, 1))))
    return Image.fromarray(random.normal(blurred, 6).clip(0, 255).astype(np.uint8)).convert("RGB")
