"""YOLO: one text file per image, with a line per object, in fractions of the image."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from tersa.data.boxes.drawn import Drawn, ImageIndex, Labels, Shape, malformed, numbers, read_lines, read_text
from tersa.data.splits import split_named
from tersa.errors import TersaError

NAME_LISTS = "classes.txt", "obj.names", "classes.names"
LARGEST_FRACTION = 2  # a box may overhang the image, but beyond this the numbers are pixels


def label_files(files: list[Path], image_index: ImageIndex) -> list[Path]:
    """Picks the text files that label an image."""
    texts = [file for file in files if file.suffix.lower() == ".txt" and file.name.lower() not in NAME_LISTS]
    folders = {file.parent for file in texts if file in image_index}
    # Beside these, a file of numbers is the label of a missing image, and any other is a note.
    return [file for file in texts if file in image_index or (file.parent in folders and has_numbers(file))]


def has_numbers(file: Path) -> bool:
    """Whether the file opens with a class and a coordinate."""
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        return bool(re.match(r"\s*\d+(\.0*)?[\s,;]+[-.\d]", text.read(200)))


def read(files: list[Path], image_index: ImageIndex) -> Labels:
    """Reads the labels of all YOLO files, with the names and splits of data.yaml."""
    labels = Labels()
    settings = [
        (file, fields) for file in files if file.suffix.lower() in (".yaml", ".yml") and (fields := _yaml(file))
    ]
    if len(settings) > 1:
        raise TersaError(f"Both {settings[0][0]} and {settings[1][0]} name classes. Pass one of them as the data.")
    names = _names(*settings[0]) if settings else _listed_names(files)
    keypoints, outlines = _keypoint_numbers(*settings[0]) if settings else None, list[Any]()
    for file in label_files(files, image_index):
        lines = [(number, line) for number, line in read_lines(file) if not line.startswith("#")]
        shapes = [_shape(file, number, line, names, keypoints or 0) for number, line in lines]
        labels.add(image_index.labelled_by(file), Drawn(shapes, (1, 1)), file)
        labels.anomalies["Objects whose keypoints are left out"] += len(shapes) * bool(keypoints)
        outlines += [shape.outline for shape in shapes]
    if keypoints is None and outlines and all(own and _may_be_pose(own[0], len(outlines[0][0])) for own in outlines):
        raise TersaError(
            f"The rows in {file.parent} could be polygons, or boxes followed by keypoints. In data.yaml, add "
            "`kpt_shape: [KEYPOINTS, 2 or 3]` for keypoints, or `kpt_shape: []` for polygons."
        )
    if settings:
        labels.splits = _splits(*settings[0], image_index)
    if names is None:
        labels.anomalies["Classes known only by number, as no data.yaml or classes.txt names them"] = len(
            {shape.label for drawn in labels.drawn.values() for shape in drawn.shapes}
        )
    return labels


def stated_root(files: list[Path], optional: bool) -> Path | None:
    """The folder under data.yaml's `path`. Ultralytics looks from the current folder, and then in `datasets`."""
    for file in files:
        if (fields := _yaml(file)) and isinstance(path := fields.get("path"), str) and path:
            path = os.path.expanduser(path.replace("\\", "/"))  # noqa: PTH111, as Path's own raises on an unknown user
            bases = file.parent, Path.cwd(), file.parent / "datasets", file.absolute().parent.parent / "datasets"
            if found := next(filter(os.path.isdir, (base / path for base in bases)), None):
                return found.resolve()
            if not optional:
                raise TersaError(f"{file}: its `path`, {path}, is not a folder here. Correct it.")
    return None


def _keypoint_numbers(file: Path, fields: dict[str, Any]) -> int | None:
    """How many numbers follow each box, if the file says."""
    if (shape := fields.get("kpt_shape")) in (None, []):
        return None if shape is None else 0
    if not (isinstance(shape, list) and len(shape) == 2 and all(re.fullmatch(r"\d{1,6}", str(n)) for n in shape)):
        raise TersaError(f"{file}: `kpt_shape` must be two numbers, as in [17, 3]. Correct the file.")
    return int(shape[0]) * int(shape[1])


def _may_be_pose(values: list[float], length: int) -> bool:
    """Whether a polygon also reads as a box in the image, with points inside it. Hidden points are at 0, 0."""
    x, y, width, height, *rest = values
    if len(values) != length or max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.55:
        return False
    if len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1, 2}:  # each point's visibility
        return True
    points = zip(rest[::2], rest[1::2], strict=True)
    return all((abs(a - x) <= 0.6 * width and abs(b - y) <= 0.6 * height) or a == b == 0 for a, b in points)


def _shape(file: Path, number: int, line: str, names: dict[int, str] | None, keypoints: int) -> Shape:
    try:
        kind, *values = numbers(line.split())
    except ValueError as error:
        raise malformed(file, number, f"{error}; numbers have a decimal point, and spaces between them") from error
    if keypoints and len(values) not in (4, 4 + keypoints):
        raise malformed(file, number, f"it has {len(values) + 1} numbers, and `kpt_shape` asks for {5 + keypoints}")
    values = values[:4] if keypoints else values
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        problem = f"it has {len(values) + 1} numbers, not a class followed by x, y, width and height or by a polygon"
        problem += " (for keypoints, data.yaml needs `kpt_shape`)" * (len(values) > 5)
        raise malformed(file, number, problem)
    if max(map(abs, values)) > LARGEST_FRACTION:
        raise malformed(file, number, "its numbers must be fractions of the image, from 0 to 1, and not pixels")
    if kind < 0 or kind % 1 or (names is not None and int(kind) not in names):
        among = "" if names is None else f" among the {len(names)} names"
        raise malformed(file, number, f"there is no class {kind:g}{among}")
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
    splits, root = dict[Path, str](), image_index.root
    bases = [file.parent if file.parent.is_relative_to(root) else root]
    if (stated := stated_root([file], optional=True)) and stated.is_relative_to(root.resolve()):
        bases.insert(0, root / stated.relative_to(root.resolve()))
    for key in sorted(filter(split_named, fields), key=lambda key: split_named(key) != "train"):
        for place in fields[key] if isinstance(fields[key], list) else [fields[key]]:
            parts = [part for part in re.split(r"[/\\]", place if isinstance(place, str) else "") if part.strip(".")]
            tails = (base.joinpath(*parts[start:]) for base in bases for start in range(len(parts)))
            if found := next(filter(os.path.exists, tails), None):
                listed = (
                    (image_index.find(found.parent, line) for _, line in read_lines(found)) if found.is_file() else None
                )
                images = listed or (image for image in image_index.images if image.is_relative_to(found))
                splits = dict.fromkeys(filter(None, images), str(split_named(key))) | splits
    return splits
