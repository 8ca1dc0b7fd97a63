"""Labels as their files give them, and the matching of those files to images."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from tersa.data.images import SUFFIXES
from tersa.data.splits import SPLITS, split_named
from tersa.errors import TersaError

MAX_LABEL_BYTES = 20_000_000  # of a file that labels one image, or names classes
MAX_OBJECTS = 10_000  # in one image
MAX_COORDINATE = 1e9
ROLES = {"images", "jpegimages", "labels", "annotations"}  # folders that tell an image from its labels

Key = TypeVar("Key")
# Polygons as flat lists of x and y; COCO's run lengths; or a value in a palette image.
Outline = list[list[float]] | dict[str, Any] | tuple[Path, int]


@dataclass(frozen=True)
class Shape:
    label: str
    box: Sequence[float]  # xmin, ymin, xmax, ymax
    outline: Outline | None = None
    crowd: bool = False


@dataclass(frozen=True)
class Drawn:
    """One image's labels."""

    shapes: list[Shape]
    size: tuple[float, float] | None = None  # the (width, height) that they were drawn on; (1, 1) for fractions


@dataclass
class Labels:
    """What a format's reader finds."""

    drawn: dict[Path, Drawn] = field(default_factory=dict)  # by image
    splits: dict[Path, str] = field(default_factory=dict)  # where the labels state one
    anomalies: Counter[str] = field(default_factory=Counter)

    @property
    def notes(self) -> list[str]:
        return [f"{anomaly}: {count}." for anomaly, count in self.anomalies.items() if count]

    def add(self, image: Path | None, drawn: Drawn, source: Path) -> None:
        if len(drawn.shapes) > MAX_OBJECTS:
            raise TersaError(f"{source} gives one image more than {MAX_OBJECTS:,} boxes. Cut the image into tiles.")
        if image is None:
            self.anomalies["Labels left out as they have no image"] += 1
        elif image in self.drawn:
            self.anomalies["Labels left out as their image already has some"] += 1
        else:
            self.drawn[image] = drawn


class ImageIndex:
    """Finds the image that a label means. Of several with one name, it is the one whose folders agree best."""

    def __init__(self, root: Path, images: Sequence[Path]) -> None:
        self.root, self.images = root, images

    @cached_property
    def _by_path(self) -> dict[tuple[str, ...], list[Path]]:
        return self._grouped(self._key)

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        return self._grouped(lambda image: _plain(image.stem))

    def __contains__(self, label_file: Path) -> bool:
        return _plain(label_file.stem) in self._by_stem

    def labelled_by(self, file: Path) -> Path | None:
        return self.find(file.parent, f"{file.stem}.jpg", exact_suffix=False)

    def find(self, folder: Path, name: str, hints: Iterable[str] = (), exact_suffix: bool = True) -> Path | None:
        """Finds the image that a file in `folder` names: by a bare id, or a path, perhaps of another machine."""
        *folders, last = name.replace("\\", "/").split("/")
        has_suffix = Path(last).suffix.lower() in SUFFIXES
        path = folder.joinpath(*filter(None, folders), last if has_suffix else f"{last}.jpg")
        wanted, splits = {*self._key(path), *hints}, set(self._key(path)[:-1]).intersection(SPLITS.values())
        scores = {}
        for image in self._by_path.get(self._key(path)) or self._by_stem.get(_plain(path.stem), []):
            own = set(self._key(image)[:-1])
            # The label of a missing image must not pass to its namesake in another split.
            if not (splits and own.intersection(SPLITS.values())) or own & splits:
                scores[image] = len(wanted & own), exact_suffix and _plain(image.name) == _plain(last)
        top = max(scores.values(), default=None)
        best = [image for image, score in scores.items() if score == top]
        if len(best) > 1:
            raise TersaError(f"The labels of {path.stem!r} in {folder} fit both {best[0]} and {best[1]}. Rename one.")
        return best[0] if best else None

    def _grouped(self, key: Callable[[Path], Key]) -> dict[Key, list[Path]]:
        groups = defaultdict(list)
        for image in self.images:
            groups[key(image)].append(image)
        return groups

    def _key(self, path: Path) -> tuple[str, ...]:
        folders = map(_plain, path.parent.parts[len(self.root.parts) :])
        return *(split_named(part) or part for part in folders if part not in ROLES), _plain(path.stem)


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not empty, numbered from 1."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def read_text(path: Path, limit: int = MAX_LABEL_BYTES) -> str:
    """Reads a label file of UTF-8."""
    check_bytes(path, limit)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise malformed(path, error.object[: error.start].count(b"\n") + 1, "it is not UTF-8") from error


def check_bytes(path: Path, limit: int = MAX_LABEL_BYTES) -> None:
    """Refuses a file above the limit."""
    if path.stat().st_size > limit:
        raise TersaError(f"{path} is larger than {limit:,} bytes, the limit for such a file. Split it.")


def numbers(words: Iterable[Any]) -> list[float]:
    """Reads coordinates. For a bad one it raises ValueError, with a phrase that fits `malformed`."""
    values = []
    for word in words:
        try:
            value = float(word)
        except (TypeError, ValueError, OverflowError):
            value = math.nan
        if not abs(value) < MAX_COORDINATE:
            raise ValueError(f"{str(word)[:40]!r} is not a usable number")
        values.append(value)
    return values


def malformed(path: Path, line: int, problem: str) -> TersaError:
    """Makes the error for a bad line of a label file."""
    return TersaError(f"{path}, line {line}: {problem}. Correct the file, or remove it.")
