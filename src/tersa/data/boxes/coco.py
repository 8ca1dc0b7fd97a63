"""COCO JSON: one file per split."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from tersa.data.boxes.drawn import Drawn, ImageIndex, Labels, Outline, Shape, malformed, numbers, read_text
from tersa.data.splits import split_named
from tersa.models.picture import MAX_PIXELS

MAX_BYTES = 2_000_000_000
PEEK = 1_000_000
LISTS = "images", "categories", "annotations"
STRING_OR_BRACE = re.compile(r'"(?:[^"\\]|\\.)*+"|\{')


def label_files(files: list[Path], image_index: ImageIndex) -> list[Path]:
    """Picks the COCO files that hold boxes."""
    found = [file for file in files if file.suffix.lower() == ".json" and _looks_like_coco(file)]
    # COCO's own download also has captions and key points, for the same images.
    return [file for file in found if file.name.startswith("instances")] or found


def _looks_like_coco(file: Path) -> bool:
    with file.open("rb") as content:
        start = content.read(PEEK).replace(b"\0", b"")
    lists, entries = rb'"(images|annotations)"\s*:', rb'"(file_name|category_id)"\s*:'
    return bool(re.search(lists, start) and re.search(entries, start))


def read(files: list[Path], image_index: ImageIndex) -> Labels:
    """Reads the labels of all COCO files."""
    labels = Labels()
    for file in map(_File, label_files(files, image_index)):
        if "annotations" in file.fields:
            file.read_into(labels, image_index)
        else:  # such as COCO's own image_info_test2017.json
            labels.anomalies[f"Images left out as {file.path.name} has no annotations"] += len(file.fields["images"])
    return labels


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = read_text(path, MAX_BYTES)
        try:
            self.fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            problem = f"it is not valid JSON ({getattr(error, 'msg', 'a number or a nesting is too large')})"
            raise malformed(path, getattr(error, "lineno", 1), problem) from error
        only_images = isinstance(self.fields, dict) and "annotations" not in self.fields
        for name in LISTS[:1] if only_images else LISTS:
            entries = self.fields.get(name) if isinstance(self.fields, dict) else None
            if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
                raise malformed(path, 1, f'a COCO file needs a list of objects named "{name}"')

    def read_into(self, labels: Labels, image_index: ImageIndex) -> None:
        names, images = self.by_id("categories"), self.by_id("images")
        shapes: dict[str, list[Shape]] = defaultdict(list)
        for entry in self.fields["annotations"]:
            with self.reading(entry):
                if (category := _id(entry["category_id"])) not in names:
                    raise ValueError(f"category_id {category} is not among the categories")
                name = str(names[category].get("name") or "").strip() or category
                shapes[_id(entry["image_id"])].append(_shape(name, entry))
        labels.anomalies["Labels left out as they have no image"] += len(shapes.keys() - images.keys())
        for kind, ids in ("category", names), ("image", images):
            if known := [int(key) for key in ids if key.isdecimal()]:
                labels.anomalies[f"Gaps in the COCO {kind} ids, which change nothing"] += sum(
                    after - before > 1 for before, after in pairwise(sorted(known))
                )
        split = next(filter(None, map(split_named, re.findall("[A-Za-z]+", self.path.stem)[::-1])), None)
        for key, entry in images.items():
            with self.reading(entry):
                name, size = str(entry["file_name"]), numbers([entry.get("width") or 0, entry.get("height") or 0])
            image = image_index.find(self.path.parent, name, [split] if split else [])
            labels.add(image, Drawn(shapes[key], (size[0], size[1]) if min(size) >= 1 else None), self.path)
            if image and split:
                labels.splits.setdefault(image, split)

    def by_id(self, name: str) -> dict[str, dict[str, Any]]:
        table: dict[str, dict[str, Any]] = {}
        for entry in self.fields[name]:
            with self.reading(entry):
                if table.setdefault(_id(entry["id"]), entry) != entry:
                    raise ValueError(f"two {name} have the id {_id(entry['id'])}")
        return table

    @contextmanager
    def reading(self, entry: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except (KeyError, ValueError) as error:
            name, index = next((name, n) for name in LISTS for n, e in enumerate(self.fields[name]) if e is entry)
            problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise malformed(self.path, self.line_of(entry), f"in {name}[{index}], {problem}") from error

    def line_of(self, entry: dict[str, Any]) -> int:
        """The parser keeps no positions, but objects come in the order of their opening braces."""
        before, waiting = 0, [self.fields]
        while (value := waiting.pop()) is not entry:
            before += isinstance(value, dict)
            inside = value.values() if isinstance(value, dict) else value
            waiting += [part for part in reversed(inside) if isinstance(part, dict | list)]
        text = read_text(self.path, MAX_BYTES)
        braces = (match.start() for match in STRING_OR_BRACE.finditer(text) if match[0] == "{")
        return text.count("\n", 0, next(islice(braces, before, None))) + 1


def _id(value: Any) -> str:
    """1, 1.0 and "1" are one id."""
    return str(value).removesuffix(".0")


def _shape(name: str, entry: dict[str, Any]) -> Shape:
    outline, box = _outline(entry.get("segmentation")), entry.get("bbox")
    crowd = str(entry.get("iscrowd")).lower() in ("1", "1.0", "true")
    if not box and isinstance(outline, list):
        xs, ys = ([value for polygon in outline for value in polygon[start::2]] for start in (0, 1))
        return Shape(name, [min(xs), min(ys), max(xs), max(ys)], outline, crowd)
    if not (isinstance(box, list) and len(box) == 4):
        raise ValueError("bbox must be four numbers: x, y, width and height")
    x, y, width, height = numbers(box)
    return Shape(name, [x, y, x + width, y + height], outline, crowd)


def _outline(given: Any) -> Outline | None:
    if not given:
        return None
    if isinstance(given, list):
        polygons = [numbers(part) for part in (given if all(isinstance(p, list) for p in given) else [given])]
        if any(len(polygon) % 2 for polygon in polygons):
            raise ValueError("a polygon has an odd count of numbers")
        return [polygon for polygon in polygons if len(polygon) >= 6] or None
    if not (isinstance(given, dict) and isinstance(given["size"], list) and isinstance(given["counts"], str | list)):
        raise ValueError("segmentation must be polygons, or run lengths with a size and counts")
    height, width = map(int, numbers(given["size"]))
    runs = run_lengths(given["counts"])
    usable = min(height, width) >= 1 and height * width <= MAX_PIXELS
    if not usable or min(runs, default=-1) < 0 or sum(runs) != height * width:
        raise ValueError("the segmentation's counts do not fill its size")
    return {"size": [height, width], "counts": runs}


def run_lengths(counts: str | list[Any]) -> list[int]:
    """Read here, because pycocotools' C code trusts its input.

    In text, each character holds 5 bits of a signed number and a flag for more. From the fourth on, a number is the
    difference from the one two before it.
    """
    if isinstance(counts, list):
        return [int(run) for run in numbers(counts)]
    runs: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in counts):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32 or shift > 60:
            runs.append(value - ((code & 16) << shift - 4) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
