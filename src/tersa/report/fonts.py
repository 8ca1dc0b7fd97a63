"""Fonts for labels in any script. Those that Pillow and Matplotlib bring have few."""

from functools import cache
from typing import Any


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
    return (text, font) if (font := font_for(text)) else (stand_in, None)
