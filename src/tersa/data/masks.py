"""Which class each value of a segmenter's true masks means."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import numpy as np
from PIL import Image

from tersa.data.classes import WHOLE_NUMBER, ClassNames
from tersa.data.rows import read_rows, read_text
from tersa.errors import TersaError, first_line
from tersa.models.picture import FORMATS, Picture, upright, upright_size

IGNORED, USUAL_IGNORE = -1, 255
WHITE, WIDE_WHITE = 255, 65_535
COLOUR = 1 << 24  # is added to a packed colour, so that it is no class's number
VOC_BORDER = COLOUR + 0xE0E0C0
LABEL_MAP = re.compile(r"([^:]+):\s*(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})\s*(?::.*)?")
BLUR = 32  # grey levels by which JPEG moves a flat part of a mask
BLURRED_GREYS, BLURRED_SHARE = 3, 0.2  # soft edges have at least so many light greys, on at most this share
CITYSCAPES_IDS = 34  # in its labelIds, of which these are the 19 classes that models learn
CITYSCAPES_CLASSES = 7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33

Channel = TypeVar("Channel", int, np.ndarray)


class Stored(NamedTuple):
    """One mask, as its file has it."""

    values: np.ndarray  # greys, packed colours, or places in the palette
    palette: np.ndarray | None  # the grey, or the packed colour, at each place
    lossy: bool


def _stored(file: Path) -> Stored:
    try:
        with Image.open(file, formats=FORMATS) as mask:
            lossy = mask.format in ("JPEG", "MPO")
            if mask.mode == "P":
                return Stored(places := np.asarray(mask).astype(np.int32), _palette(mask, places), lossy)
            if len(mask.getbands()) == 1:
                return Stored(_whole_numbers(np.asarray(mask)), None, lossy)
            red, green, blue, alpha = np.moveaxis(np.asarray(mask.convert("RGBA")).astype(np.int32), 2, 0)
    except Exception as error:  # each decoder has errors of its own
        raise TersaError(f"The mask {file} cannot be read: {first_line(error)}.") from error
    colours, tint = _packed(red, green, blue), max(abs(red - green).max(), abs(red - blue).max())
    if np.ptp(colours) == 0 and np.ptp(alpha):  # it is cut out of one colour
        return Stored(alpha, None, lossy)
    return Stored(green if tint <= BLUR * (green.max() > WHITE - BLUR) else colours, None, lossy)


def _palette(mask: Image.Image, places: np.ndarray) -> np.ndarray | None:
    """One that is blank, or does not tell the places apart, says nothing."""
    stated = mask.getpalette() or []
    colours = np.pad(np.array(stated, np.int32), (0, 3 * 256 - len(stated))).reshape(-1, 3)
    palette, used = np.where(np.ptp(colours, axis=1) == 0, colours[:, 0], _packed(*colours.T)), np.unique(places)
    return palette if palette.any() and len(np.unique(palette[used])) == len(used) else None


def _whole_numbers(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f" and (values % 1).any():
        raise ValueError("its values are no whole numbers. Round them to the classes' numbers")
    return values.astype(np.int32)


def _numbered(file: Path) -> dict[int, str]:
    """Under a header, each row starts with a value and a name."""
    rows = [(line, [*filter(None, cells)]) for line, cells in read_rows(file, WHOLE_NUMBER.fullmatch)]
    rows = rows if rows and WHOLE_NUMBER.fullmatch(rows[0][1][0]) else rows[1:]
    matches = {line: len(cells) > 1 and WHOLE_NUMBER.fullmatch(cells[0]) for line, cells in rows}
    _check_lines(file, matches, "1,cat")
    return {int(match[1]): cells[1] for (_, cells), match in zip(rows, matches.values(), strict=True) if match}


def _coloured(file: Path) -> dict[int, str]:
    lines = enumerate(map(str.strip, read_text(file).split("\n")), 1)
    matches = {number: LABEL_MAP.fullmatch(line) for number, line in lines if line and not line.startswith("#")}
    _check_lines(file, matches, "cat:128,0,0")
    return {_packed(*map(int, match.groups()[1:])): match[1].strip() for match in matches.values() if match}


def _check_lines(file: Path, matches: Mapping[int, object], example: str) -> None:
    if not (matches and all(matches.values())):
        line = next((number for number, match in matches.items() if not match), 1)
        raise TersaError(f"{file}, line {line}: this should name a class of the masks, as in {example}.")


class Survey(NamedTuple):
    """What all of the masks hold. Each value has the first file that holds it."""

    as_stored: dict[int, Path]
    as_shown: dict[int, Path]  # through their palettes
    palette: set[tuple[int, int]]  # each place that is used, with each colour that it has
    grey_share: float  # of the pixels, that are neither nearly black nor nearly white
    lossy: Path | None


@dataclass(frozen=True)
class Masks:
    """Reads them as a class for each pixel, or IGNORED."""

    root: Path
    files: Sequence[Path]
    classes: Sequence[str]
    ignore: int | None
    reduce_labels: bool  # whether 0 is ignored, and the classes count from 1

    def read(self, file: Path, image: Picture) -> np.ndarray:
        stored, palette, _ = _stored(file)
        values, inverse = np.unique(
            stored if palette is None or self.by_place else palette[stored], return_inverse=True
        )
        mask = np.array([self.meanings[value] for value in values], np.int32)[inverse].reshape(stored.shape)
        return as_upright(mask, image)

    @cached_property
    def survey(self) -> Survey:
        """One mask alone does not show what its values mean."""
        as_stored, as_shown, pairs = dict[int, Path](), dict[int, Path](), set[tuple[int, int]]()
        greys, pixels, lossy = 0, 0, None
        for file in self.files[::-1]:
            mask = _stored(file)
            values, counts = np.unique(mask.values, return_counts=True)
            shown = values if mask.palette is None else mask.palette[values]
            as_stored |= dict.fromkeys(values.tolist(), file)
            as_shown |= dict.fromkeys(shown.tolist(), file)
            pairs.update([] if mask.palette is None else zip(values.tolist(), shown.tolist(), strict=True))
            greys += counts[(shown > BLUR) & (shown < WHITE - BLUR)].sum()
            pixels, lossy = pixels + counts.sum(), file if mask.lossy else lossy
        return Survey(as_stored, as_shown, pairs, greys / pixels, lossy)

    @cached_property
    def by_place(self) -> bool:
        """Whether a place in a palette is the value. Some writers number the greys or colours as they please."""
        as_stored, as_shown, palette, *_ = self.survey
        by_colour = any(value >= COLOUR for value in self.legend)
        black_is_a_class = not self.legend and any((place, 0) in palette for place in range(1, len(self.classes)))
        if by_colour or self._only_black_and_white(as_shown):
            return False
        if not as_shown.keys() <= self.numbers.keys():
            return len(palette) == len(dict(palette)) and not black_is_a_class
        if as_shown.keys() == {0, WHITE} != as_stored.keys() and self.ignore is None:
            raise TersaError(
                f"{as_shown[WHITE]} has a palette, whose white could be a class or the pixels to leave out. Add a "
                "labelmap.txt with lines such as cat:255,255,255, or pass --ignore 255."
            )
        return False

    @cached_property
    def is_black_and_white(self) -> bool:
        """Whether white is the second of two classes. The edges may be soft, as after JPEG or resizing."""
        return self._only_black_and_white(self.holders)

    def _only_black_and_white(self, holders: Mapping[int, Path]) -> bool:
        shown = holders.keys()
        if len(self.classes) != 2 or self.legend or self.ignore is not None or self.reduce_labels:
            return False
        if (white := max(shown)) in (WHITE, WIDE_WHITE) and shown <= {0, white}:
            return True
        light = [grey for grey in shown if 2 * grey > WHITE]
        soft = len(light) >= BLURRED_GREYS or (self.survey.lossy and light)
        return bool(soft and WHITE - BLUR < white <= WHITE and self.survey.grey_share <= BLURRED_SHARE)

    @cached_property
    def numbers(self) -> dict[int, int]:
        """The class of each value that means something."""
        count = len(self.classes)
        if self.legend:
            # A mask whose colours are all grey is read as greys.
            greys = {value & WHITE: n for value, n in self.legend.items() if value == _packed(*[value & WHITE] * 3)}
            known = {VOC_BORDER: IGNORED} | greys | self.legend
        elif count < CITYSCAPES_IDS and self.files[0].stem.endswith("_labelIds"):
            known = dict.fromkeys(range(CITYSCAPES_IDS), IGNORED)
            known |= dict(zip(CITYSCAPES_CLASSES, range(count), strict=False))
        else:
            known = {0: IGNORED} | {index + self.reduce_labels: index for index in range(count)}
        return {USUAL_IGNORE: IGNORED} | known if self.ignore is None else known | {self.ignore: IGNORED}

    @cached_property
    def meanings(self) -> dict[int, int]:
        """The class of every value in any mask."""
        if self.is_black_and_white:
            return {grey: int(2 * grey > WHITE) for grey in self.holders}
        if lossy := self.survey.lossy:
            raise TersaError(
                f"{lossy} is a JPEG, which blurs the classes' values. Only black and white masks, for two classes, "
                "survive that. Export the masks again as PNG."
            )
        if unknown := self.holders.keys() - self.numbers.keys():
            raise self._no_class(min(unknown), self.holders[min(unknown)])
        return self.numbers

    @property
    def holders(self) -> dict[int, Path]:
        return self.survey.as_stored if self.by_place else self.survey.as_shown

    @property
    def has_a_class(self) -> bool:
        """Whether any pixel counts."""
        return any(self.meanings[value] != IGNORED for value in self.holders)

    @cached_property
    def legend(self) -> dict[int, int]:
        """The class of each colour in CVAT's labelmap.txt, or of each value in Roboflow's _classes.csv."""
        homes = [self.root, *(folder for folder in self.files[0].parents if folder.is_relative_to(self.root))]
        files = (home / name for home in homes for name in ("labelmap.txt", "_classes.csv"))
        if not (file := next(filter(Path.is_file, files), None)):
            return {}
        names = _numbered(file) if file.suffix == ".csv" else _coloured(file)
        classes = ClassNames(self.classes)
        legend = {value: classes.index(name) for value, name in names.items()}
        if unrecognised := [names[value] for value, index in legend.items() if index is None and value != self.ignore]:
            raise TersaError(f"{file} names {unrecognised[0]!r}, which is no class of the model. Pass --classes.")
        return cast(dict[int, int], legend)

    def _no_class(self, value: int, file: Path) -> TersaError:
        if value >= COLOUR:
            return TersaError(
                f"{file} has the colour #{value - COLOUR:06x}, and nothing says which class that is. Put a "
                "labelmap.txt beside the masks, with a line for each class such as cat:128,0,0."
            )
        cure = f"If that marks pixels to leave out, pass --ignore {value}."
        if value == len(self.classes):
            cure += " If the classes count from 1, and 0 is left out, pass --reduce-labels."
        return TersaError(f"{file} has the value {value}, and the model has {len(self.classes)} classes. {cure}")


def as_upright(mask: np.ndarray, image: Picture) -> np.ndarray:
    """A mask that has the size in which a turned photo is stored gets the same turn."""
    size, orientation = upright_size(image)
    return np.asarray(upright(Image.fromarray(mask), orientation)) if size == mask.shape != size[::-1] else mask


def _packed(red: Channel, green: Channel, blue: Channel) -> Channel:
    return COLOUR + (red << 16) + (green << 8) + blue
