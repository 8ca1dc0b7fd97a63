"""A segmenter's true masks: which file belongs to which image, and which class each of its values means."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TypeVar, cast

import numpy as np
from PIL import Image

from tersa.data.classes import WHOLE_NUMBER, ClassNames
from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.listing import Listing
from tersa.data.rows import read_rows, read_text
from tersa.data.splits import SPLITS, places
from tersa.errors import TersaError, first_line
from tersa.models.picture import FORMATS, Picture, upright, upright_size

OF_MASKS = r"masks?|labels?|labeltrainids|annotations?|ann|ground.?truth|gt(fine)?|seg(mentations?|mentationclass)?"
OF_OBJECTS = "segmentationobject"  # Pascal VOC's, which number the objects and not their classes
OF_IMAGES = r"(jpeg)?images?|imgs?|leftimg8bit|photos?|dir|trimaps"
IGNORED, USUAL_IGNORE = -1, 255
COLOUR = 1 << 24  # is added to a packed colour, so that it is no class's number
VOC_BORDER = COLOUR + 0xE0E0C0
LABEL_MAP = re.compile(r"([^:]+):\s*(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})\s*(?::.*)?")

Channel = TypeVar("Channel", int, np.ndarray)


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"[\s._-]*(?<![a-z])({pattern})(?![a-z])[\s._-]*")


MASK_WORDS, ROLE_WORDS = _words(f"{OF_MASKS}|{OF_OBJECTS}"), _words(f"{OF_MASKS}|{OF_OBJECTS}|{OF_IMAGES}")


def with_masks(listing: Listing) -> tuple[Dataset, list[Picture]]:
    """The images without the masks among them. An image's label is its mask's place in the second list.

    An image and its mask have the same path, but for words such as `images` and `masks`.
    """
    groups, names = defaultdict[tuple[str, ...], list[int]](list), listing.names
    for index, name in enumerate(names):
        groups[_without_roles(name)].append(index)
    marks, pairs, masks = [len(MASK_WORDS.findall(name.casefold())) for name in names], dict[int, int](), set[int]()
    for group in groups.values():
        images = [index for index in group if marks[index] == min(marks[one] for one in group)]
        others = [index for index in group if index not in images]
        masks.update(others)
        own = [index for index in others if OF_OBJECTS not in names[index].casefold()]
        if own and len(images) + len(own) > 2:
            listed = ", ".join(names[index] for index in (*images, *own)[:3])
            raise TersaError(f"Of {listed}, only one image and one mask can belong together. Move the others.")
        pairs |= zip(images, own, strict=False)
    folders = [PurePosixPath(name).parent for name in names]
    of_masks = {folders[index] for index in masks} - {folders[index] for index in pairs}
    kept = [index for index in range(len(names)) if index not in masks and folders[index] not in of_masks]
    own_names, pictures = [names[index] for index in kept], [listing.pictures[index] for index in kept]
    splits = places([list(_without_roles(name)[:-1]) for name in own_names], may_be_classes=False)[0]
    stated = _voc_splits(listing.path)
    splits = [stated.get(PurePosixPath(name).stem, split) for name, split in zip(own_names, splits, strict=True)]
    source = f"Masks: {len(pairs):,} of {len(kept):,} images have one."
    return Dataset(own_names, pictures, splits, [pairs.get(n, UNLABELLED) for n in kept], [], source), listing.pictures


def _without_roles(name: str) -> tuple[str, ...]:
    *folders, stem = (ROLE_WORDS.sub("", part) for part in PurePosixPath(name.casefold()).with_suffix("").parts)
    return *filter(None, folders), stem


def _voc_splits(root: Path) -> dict[str, str]:
    """By the image's stem."""
    lists = sorted(file for above in ("", "*/", "*/*/") for file in root.glob(f"{above}ImageSets/Segmentation/*.txt"))
    return {stem: SPLITS[file.stem] for file in lists if file.stem in SPLITS for stem in read_text(file).split()}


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


@dataclass(frozen=True)
class Masks:
    """Reads them as a class for each pixel, or IGNORED."""

    root: Path
    files: Sequence[Path]
    classes: Sequence[str]
    ignore: int | None
    reduce_labels: bool  # whether 0 is ignored, and the classes count from 1

    def read(self, file: Path, image: Picture) -> np.ndarray:
        """Upright. One that has the size in which a turned photo is stored gets the same turn."""
        stored = self._values(file)
        values, inverse = np.unique(stored, return_inverse=True)
        mask = np.array([self.meanings[value] for value in values], np.int32)[inverse].reshape(stored.shape)
        size, orientation = upright_size(image)
        return np.asarray(upright(Image.fromarray(mask), orientation)) if size == mask.shape != size[::-1] else mask

    @cached_property
    def meanings(self) -> dict[int, int]:
        """The class of every value in any mask, as one mask alone does not show what 255 means."""
        holders = {value: file for file in self.files[::-1] for value in np.unique(self._values(file)).tolist()}
        count, ignore = len(self.classes), USUAL_IGNORE if self.ignore is None else self.ignore
        if self.legend:
            known = {VOC_BORDER: IGNORED, ignore: IGNORED} | self.legend
        else:
            known = {0: IGNORED} | {index + self.reduce_labels: index for index in range(count)}
            if self.ignore is None and count == 2 and holders.keys() <= {0, 255} and not self.reduce_labels:
                return {0: 0, 255: 1}
            known = {ignore: IGNORED} | known
        if unknown := holders.keys() - known.keys():
            raise self._no_class(min(unknown), holders[min(unknown)])
        return known | ({} if self.ignore is None else {self.ignore: IGNORED})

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

    def _values(self, file: Path) -> np.ndarray:
        by_colour = any(value >= COLOUR for value in self.legend)
        try:
            with Image.open(file, formats=FORMATS) as mask:
                if mask.format == "JPEG":
                    raise ValueError("JPEG blurs the classes' values, so save the masks as PNG")
                if len(mask.getbands()) == 1 and not by_colour:
                    return np.asarray(mask).astype(np.int32)
                red, green, blue = np.moveaxis(np.asarray(mask.convert("RGB")).astype(np.int32), 2, 0)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise TersaError(f"The mask {file} cannot be read: {first_line(error)}.") from error
        return red if not by_colour and (red == green).all() and (red == blue).all() else _packed(red, green, blue)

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


def _packed(red: Channel, green: Channel, blue: Channel) -> Channel:
    return COLOUR + (red << 16) + (green << 8) + blue
