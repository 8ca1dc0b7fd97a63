"""Questions about pictures, with answers that can be checked: a photo's class, and small text on a page."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tersa.adapt.imagenet import imagenet_classes
from tersa.data.lines import FONTS, font_file, read_lines
from tersa.data.listing import Listing
from tersa.data.text import Texts
from tersa.errors import TersaError
from tersa.models.picture import read_image

LETTERS = "ABCD"
PAGE, TEXT_HEIGHTS, PAGE_LINES = (2048, 512), (11, 26), 6  # pixels


@dataclass(frozen=True)
class Question:
    name: str
    picture: Callable[[], Image.Image]
    text: str
    answer: str
    by_letter: bool  # whether the answer is one of LETTERS, or else text that the reply must hold


def about_photos(folder: Path, count: int) -> list[Question]:
    """Which of four classes a photo shows. The wrong ones are others of the folder's."""
    listing, random = Listing(folder), np.random.default_rng(0)
    names = [name and imagenet_classes().get(name, name).partition(",")[0] for name in listing.labelling().single()]
    classes, labelled = sorted(set(filter(None, names))), [index for index, name in enumerate(names) if name]
    if len(classes) < len(LETTERS) or len(labelled) < count:
        raise TersaError(f"{folder} needs {count} labelled images, of {len(LETTERS)} classes or more.")
    questions = []
    for index in random.permutation(labelled)[:count]:
        wrong = random.choice([name for name in classes if name != names[index]], len(LETTERS) - 1, replace=False)
        options = random.permutation([str(names[index]), *wrong]).tolist()
        listed = "".join(f"{letter}. {option}\n" for letter, option in zip(LETTERS, options, strict=True))
        text = f"Question: What is in this picture?\nChoices:\n{listed}Answer with the letter."
        picture = partial(read_image, listing.pictures[index])
        questions.append(Question(listing.names[index], picture, text, LETTERS[options.index(names[index])], True))
    return questions


def about_pages(texts: Path, count: int) -> list[Question]:
    """A number in small print, among a few lines of the text."""
    lines, questions = read_lines(Texts(texts).held_out()[1], count + PAGE_LINES), []
    if len(lines) < count + PAGE_LINES:
        raise TersaError(f"{texts} has too little text for {count} pages.")
    for number in range(count):
        code = str(np.random.default_rng(number).integers(10_000, 100_000))
        page = partial(_page, [f"The code is {code}", *lines[number:][: PAGE_LINES - 1]], number)
        questions.append(Question(f"{code} {lines[number]}", page, "What is the code?", code, False))
    return questions


def _page(lines: list[str], seed: int) -> Image.Image:
    random, page = np.random.default_rng([seed, 1]), Image.new("RGB", PAGE, "white")
    font = ImageFont.truetype(font_file(random.choice(FONTS)), int(random.integers(*TEXT_HEIGHTS)))
    for row, line in zip(random.permutation(len(lines)), lines, strict=True):
        left = int(random.integers(PAGE[0] - int(font.getlength(line))))
        ImageDraw.Draw(page).text((left, (row + 0.4) * PAGE[1] / len(lines)), line, "black", font)
    return page
