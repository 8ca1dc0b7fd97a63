"""YOLO: one text file per image, with a line per object, in fractions of the image."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from tersa.data.boxes.drawn import Drawn, ImageIndex, Labels, Shape, malformed, numbers, read_lines, read_text
from tersa.data.dataset import split_named
from tersa.errors import TersaError

NAME_LISTS = "classes.txt", "obj.names", "classes.names"
LARGEST_FRACTION = 2  # a box may overhang the image, but beyond this the numbers are pixels


def label_files(files: list[Path], image_index: ImageIndex) -> list[Path]:
    texts = [file for file in files if file.suffix.lower() == ".txt" and file.name.lower() not in NAME_LISTS]
    folders = {file.parent for file in texts if file in image_index}
    # Beside these, a file of numbers is the label of a missing image, and any other is a note.
    return [file for file in texts if file in image_index or (file.parent in folders and has_numbers(file))]


def has_numbers(file: Path) -> bool:
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        return bool(re.match(r"\s*\d+(\.0*)?[\s,;]+[-.\d]", text.read(200)))


def read(files: list[Path], image_index: ImageIndex) -> Labels:
    labels = Labels()
    settings = [
        (file, fields) for file in files if file.suffix.lower() in (".yaml", ".yml") and (fields := _yaml(file))
    ]
    if len(settings) > 1:
        raise TersaError(f"Both {settings[0][0]} and {settings[1][0]} name classes. Pass one of them as the data.")
    names = _names(*settings[0]) if settings else _listed_names(files)
    for file in label_files(files, image_index):
        shapes = [_shape(file, number, line, names) for number, line in read_lines(file) if not line.startswith("#")]
        labels.add(image_index.labelled_by(file), Drawn(shapes, (1, 1)), file)
    if settings:
        labels.splits = _splits(*settings[0], image_index)
    if names is None:
        labels.oddities["Classes known only by number, as no data.yaml or classes.txt names them"] = len(
            {shape.label for drawn in labels.drawn.values() for shape in drawn.shapes}
        )
    return labels


def _shape(file: Path, number: int, line: str, names: dict[int, str] | None) -> Shape:
    try:
        kind, *values = numbers(line.split())
    except ValueError as error:
        raise malformed(file, number, f"{error}; numbers have a decimal point, and spaces between them") from error
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        problem = f"it has {len(values) + 1} numbers, not a class followed by x, y, width and height or by a polygon"
        raise malformed(file, number, problem)
    if max(map(abs, values)) > LARGEST_FRACTION:
        raise malformed(file, number, "its numbers must be fractions of the image, from 0 to 1, and not pixels")
    if kind < 0 or kind % 1 or (names is not None and int(kind) not in names):
        raise malformed(
            file,
            number,
            f"there is no class {kind:g}" + (f" among the {len(names)} names" if names is not None else ""),
        )
    label = str(int(kind)) if names is None else names[int(kind)]
    if len(values) > 4:
        return Shape(label, [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])], [values])
    x, y, width, height = values
    return Shape(label, [x - width / 2, y - height / 2, x + width / 2, y + height / 2])


def _yaml(file: Path) -> dict[str, Any] | None:
    """None for a file of other settings."""
    text = read_text(file)
    if not re.search(r"\bnames[\"']?\s*:", text):
        return None
    try:
        fields = yaml.load(text, yaml.BaseLoader)  # all as text, so that a class may be called "no"
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise malformed(file, mark.line + 1 if mark else 1, "it is not valid YAML") from error
    return fields if isinstance(fields, dict) and "names" in fields else None


def _names(file: Path, fields: dict[str, Any]) -> dict[int, str]:
    given = fields["names"]
    names = {str(number): name for number, name in enumerate(given)} if isinstance(given, list) else given
    if not (isinstance(names, dict) and all(key.isdecimal() and n and isinstance(n, str) for key, n in names.items())):
        raise TersaError(f"{file}: `names` must be a list of names, or pairs such as `0: cat`. Correct the file.")
    return {int(key): name for key, name in names.items()}


def _listed_names(files: list[Path]) -> dict[int, str] | None:
    lists = {tuple(name for _, name in read_lines(file)): file for file in files if file.name.lower() in NAME_LISTS}
    if len(lists) > 1:
        first, second, *_ = lists.values()
        raise TersaError(f"{first} and {second} list different classes. Keep one.")
    return dict(enumerate(next(iter(lists)))) if lists else None


def _splits(file: Path, fields: dict[str, Any], image_index: ImageIndex) -> dict[Path, str]:
    """Paths are matched by their ends, as they are often another machine's. Training has the first claim."""
    splits: dict[Path, str] = {}
    for key in sorted(filter(split_named, fields), key=lambda key: split_named(key) != "train"):
        for place in fields[key] if isinstance(fields[key], list) else [fields[key]]:
            parts = [part for part in re.split(r"[/\\]", place if isinstance(place, str) else "") if part.strip(".")]
            tails = (file.parent.joinpath(*parts[start:]) for start in range(len(parts)))
            if found := next(filter(os.path.exists, tails), None):
                listed = (
                    (image_index.find(found.parent, line) for _, line in read_lines(found)) if found.is_file() else None
                )
                images = listed or (image for image in image_index.images if image.is_relative_to(found))
                splits = dict.fromkeys(filter(None, images), str(split_named(key))) | splits
    return splits
