"""Images with their splits and labels: class folders, a table of labels, or MNIST-format files."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from tersa.data.classes import ClassNames
from tersa.data.images import find_images
from tersa.data.mnist import find_mnist, read_mnist
from tersa.data.stream import Picture
from tersa.data.table import Row, read_table

UNLABELLED = -1
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def split_named(name: str) -> str | None:
    """For "train", "val2017" and the like."""
    return SPLITS.get(re.sub(r"[\d_-]+$", "", name.casefold()))


@dataclass(frozen=True)
class Dataset:
    names: list[str]
    pictures: list[Picture]
    splits: list[str | None]
    labels: list[int]  # a class index per picture, or UNLABELLED
    notes: list[str]

    def __len__(self) -> int:
        return len(self.names)

    def subset(self, indices: Iterable[int]) -> "Dataset":
        chosen = list(indices)
        return Dataset(
            [self.names[index] for index in chosen],
            [self.pictures[index] for index in chosen],
            [self.splits[index] for index in chosen],
            [self.labels[index] for index in chosen],
            self.notes,
        )

    def split(self, name: str | None) -> "Dataset":
        """Empty if there is no such split."""
        return self.subset(index for index, split in enumerate(self.splits) if split == name)

    def labelled(self) -> "Dataset":
        return self.subset(index for index, label in enumerate(self.labels) if label != UNLABELLED)


class Listing:
    """What lies at a path, before a model's classes give its labels a meaning.

    The path is a folder, one image, or a CSV of labels beside the images.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.notes = path, list[str]()
        self.names: list[str] = []
        self.pictures: list[Picture] = []
        self._mnist_rows: list[Row] = []
        self._tables: list[Path] = []
        for split, file in find_mnist(path).items():
            pictures, labels = read_mnist(file)
            self.names += [f"{split}/{index}" for index in range(len(labels))]
            self.pictures += list(pictures)
            self._mnist_rows += [Row(str(label), split) for label in labels]
        if not self.pictures:
            is_table = path.suffix.lower() in (".csv", ".tsv") and path.is_file()
            self._files = find_images(path.parent if is_table else path)
            self.names = [file.relative_to(path if path.is_dir() else path.parent).as_posix() for file in self._files]
            self.pictures = list(self._files)
            self._tables = [path] if is_table else _tables(path) if path.is_dir() else []

    def matched(self, classes: Sequence[str] | None) -> Dataset:
        """With the labels matched to `classes` by name. With no classes, none is read."""
        if classes is None:
            return Dataset(self.names, self.pictures, self._places[0], [UNLABELLED] * len(self.names), [])
        index = cache(ClassNames(classes).index)
        names = self._given_labels or _best_matching(self._folder_levels(), index)
        labels = [UNLABELLED if name is None or (label := index(name)) is None else label for name in names]
        notes = list(self.notes)
        if strangers := [name for name, label in zip(names, labels, strict=True) if name and label == UNLABELLED]:
            examples = ", ".join(map(repr, sorted(set(strangers))[:3]))
            if 2 * len(strangers) > sum(map(bool, names)):  # the few matches are coincidences
                labels = [UNLABELLED] * len(names)
                notes.append(f"Names such as {examples} are not among the model's classes, so no labels are used.")
            else:
                notes.append(
                    f"Images unlabelled because names such as {examples} match no one class: {len(strangers)}."
                )
        return Dataset(self.names, self.pictures, self.splits, labels, notes)

    def label_names(self) -> list[str | None]:
        """Each picture's label in the data's own words. Class folders are the first level at which folders differ."""
        if self._given_labels:
            return self._given_labels
        *levels, innermost = self._folder_levels()
        return next((names for names in levels if len(set(names) - {None}) > 1), innermost)

    @cached_property
    def splits(self) -> list[str | None]:
        stated = [SPLITS.get(row.split) for row in self._rows] or [None] * len(self.names)
        return [split or folder for split, folder in zip(stated, self._places[0], strict=True)]

    @cached_property
    def _given_labels(self) -> list[str | None]:
        return [row.label or None for row in self._rows]

    @cached_property
    def _rows(self) -> list[Row]:
        """One per picture, or none if folders give the labels."""
        if not self._tables:
            return self._mnist_rows
        listed: dict[Path, Row] = {}
        for table in self._tables:
            found, absent = read_table(table, [file for file in self._files if file.is_relative_to(table.parent)])
            listed |= found
            if absent:
                self.notes.append(f"Rows of {table.name} that name no image in its folder: {absent}.")
        if strange := sorted({row.split for row in listed.values()} - {"", *SPLITS}):
            self.notes.append(f"The table's split {strange[0]!r} is not train, val or test, so it is ignored.")
        return [listed.get(file, Row("", "")) for file in self._files]

    @cached_property
    def _places(self) -> tuple[list[str | None], list[list[str]]]:
        """Each picture's split by its path, and its folders below that."""
        paths = [name.split("/")[:-1] for name in self.names]
        depth = 0  # an unpacked archive wraps the splits in a folder or two
        while len(tops := {tuple(path[depth : depth + 1]) for path in paths}) == 1 and any(tops):
            if paths[0][depth].casefold() in SPLITS:
                break
            depth += 1
        splits = [SPLITS.get(path[depth].casefold()) if len(path) > depth else None for path in paths]
        # Beside `car` and `plane`, a `train` with no folders in it is a class.
        flat = all(len(path) == depth + 1 for path, split in zip(paths, splits, strict=True) if split)
        if (
            flat
            and not self._tables
            and any(path[depth:] and not split for path, split in zip(paths, splits, strict=True))
        ):
            splits = [None] * len(paths)
        return splits, [path[depth + 1 :] if split else path for path, split in zip(paths, splits, strict=True)]

    def _folder_levels(self) -> list[list[str | None]]:
        """Each picture's folder at every depth below its split, and last the one that holds it."""
        paths = self._places[1]
        depths = [*range(max(map(len, paths))), -1]
        return [[path[depth] if len(path) > max(depth, 0) else None for path in paths] for depth in depths]


def _best_matching(levels: list[list[str | None]], index: Callable[[str], int | None]) -> list[str | None]:
    return max(levels, key=lambda names: sum(name is not None and index(name) is not None for name in names))


def _tables(root: Path) -> list[Path]:
    folders = [root, *(path for path in sorted(root.iterdir()) if path.is_dir() and path.name.casefold() in SPLITS)]
    return [path for folder in folders for path in sorted(folder.iterdir()) if path.name.casefold() == "labels.csv"]
