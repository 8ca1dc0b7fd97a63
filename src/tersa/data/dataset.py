"""A folder of images: its splits and its labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tersa.data.classes import ClassNames
from tersa.data.images import find_images
from tersa.data.table import read_table

UNLABELLED = -1
SPLITS = {"test": ("test", "testing"), "validation": ("val", "valid", "validation"), "train": ("train", "training")}


@dataclass(frozen=True)
class Dataset:
    root: Path
    files: list[Path]
    labels: list[int]  # a class index per file, or UNLABELLED
    notes: list[str]

    def split(self, name: str) -> "Dataset":
        """The files under that split's folder; none if there is no such folder."""
        inside = [self.name(file).partition("/")[0].casefold() in SPLITS[name] for file in self.files]
        files = [file for file, keep in zip(self.files, inside, strict=True) if keep]
        labels = [label for label, keep in zip(self.labels, inside, strict=True) if keep]
        return Dataset(self.root, files, labels, self.notes)

    def name(self, file: Path) -> str:
        return file.relative_to(self.root).as_posix()


def open_dataset(path: Path, classes: Sequence[str] | None) -> Dataset:
    """`path` is a folder, one image, or a CSV of labels beside the images. Labels are matched to `classes` by name."""
    is_table = path.suffix.lower() in (".csv", ".tsv") and path.is_file()
    files = find_images(path.parent if is_table else path)
    root = path if path.is_dir() else path.parent
    if classes is None:
        return Dataset(root, files, [UNLABELLED] * len(files), [])
    tables = [path] if is_table else _tables(root) if path.is_dir() else []
    index = cache(ClassNames(classes).index)
    notes = []
    listed: dict[Path, str] = {}
    for table in tables:
        found, absent = read_table(table, [file for file in files if file.is_relative_to(table.parent)])
        listed |= found
        if absent:
            notes.append(f"Rows of {table.name} that name no image in its folder: {absent}.")
    names = [listed.get(file) for file in files] if tables else _folder_names(root, files, index)
    labels = [UNLABELLED if name is None or (label := index(name)) is None else label for name in names]
    strangers = [name for name, label in zip(names, labels, strict=True) if name and label == UNLABELLED]
    if strangers:
        examples = ", ".join(map(repr, sorted(set(strangers))[:3]))
        if 2 * len(strangers) > sum(map(bool, names)):  # the few matches are coincidences
            labels = [UNLABELLED] * len(files)
            notes.append(f"Names such as {examples} are not among the model's classes, so no labels are used.")
        else:
            notes.append(f"Images unlabelled because names such as {examples} match no one class: {len(strangers)}.")
    return Dataset(root, files, labels, notes)


def _folder_names(root: Path, files: list[Path], index: Callable[[str], int | None]) -> list[str | None]:
    """Class folders lie at one depth below the split, or just above the images: wherever most names match."""
    paths = [file.relative_to(root).parts[:-1] for file in files]
    paths = [parts[1:] if parts and _is_split(parts[0]) else parts for parts in paths]
    depths = [*range(max(map(len, paths))), -1]
    choices = ([parts[depth] if len(parts) > max(depth, 0) else None for parts in paths] for depth in depths)
    return max(choices, key=lambda names: sum(name is not None and index(name) is not None for name in names))


def _is_split(name: str) -> bool:
    return any(name.casefold() in names for names in SPLITS.values())


def _tables(root: Path) -> list[Path]:
    folders = [root, *(path for path in sorted(root.iterdir()) if path.is_dir() and _is_split(path.name))]
    return [path for folder in folders for path in sorted(folder.iterdir()) if path.name.casefold() == "labels.csv"]
