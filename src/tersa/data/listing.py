"""What lies at a path, and where its labels come from: class folders, tables, or MNIST-format files."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from tersa.data.classes import WHOLE_NUMBER, ClassNames, class_key
from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.images import SUFFIXES, find_files, only_images
from tersa.data.label_files import TABLE_SUFFIXES, LabelFiles
from tersa.data.labelling import Knows, Labelling, either, from_columns, from_tables
from tersa.data.mnist import find_mnist, read_mnist
from tersa.data.rows import READERS
from tersa.data.splits import KEYWORDS, places
from tersa.errors import TersaError
from tersa.models.picture import Picture

TABLE_FOLDERS = "annotations", "labels", "meta", "metadata", "splits", "lists"  # which lie beside the images' folders


class Listing:
    """The path is a folder, one image, or a table of labels beside the images."""

    def __init__(self, path: Path) -> None:
        self.path, self.names, self.pictures = path, list[str](), list[Picture]()
        self._digits = list[tuple[str, ...] | None]()
        for split, file in find_mnist(path).items():
            pictures, labels = read_mnist(file)
            self.names += [f"{split}/{index}" for index in range(len(labels))]
            self.pictures += list(pictures)
            self._digits += [(str(label),) for label in labels]
        chosen = path if path.is_file() and path.suffix.lower() in READERS else None
        root = path.parent if path.is_file() else path
        if chosen and root.name.casefold() in TABLE_FOLDERS and not find_files(root, SUFFIXES):
            root = root.parent
        images, others = list[Path](), list[Path]()
        if not self.pictures:
            if path.is_file() and not chosen:
                images = [path]
            else:
                files = find_files(root, SUFFIXES | TABLE_SUFFIXES)
                images = only_images(root, files)
                others = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES and file.is_file()]
            self.names, self.pictures = [image.relative_to(root).as_posix() for image in images], list(images)
        self._files = LabelFiles(root, images, others, chosen)

    def matched(self, classes: Sequence[str] | None) -> Dataset:
        """Matches the labels to `classes` by name. With no classes, it reads none."""
        if classes is None:
            source = "Labels: none are read, as the budget of this task needs none."
            return Dataset(self.names, self.pictures, self._places[0], [UNLABELLED] * len(self.names), [], source)
        known = ClassNames(classes)
        index = cache(known.index)
        labelling = self.labelling(lambda name: index(name) is not None, index)
        names, notes = labelling.single(), []
        labels = [UNLABELLED if name is None or (label := index(name)) is None else label for name in names]
        positions = {int(number[1]) for name in set(names) if name and (number := WHOLE_NUMBER.fullmatch(name))}
        by_position = labelling.numbered and known.indices and not set(names) & set(classes)
        unrecognised = [name for name, label in zip(names, labels, strict=True) if name and label == UNLABELLED]
        examples = ", ".join(map(repr, sorted(set(unrecognised))[:3]))
        if known.indices and positions and min(positions) > 0 and max(positions) == len(classes):
            labels = [UNLABELLED] * len(names)
            notes.append(
                f"The class numbers run up to {len(classes)}, and the model's from 0 to {len(classes) - 1}. Either "
                "they count from 1, or one is a class that it lacks, so no labels are used. Use the classes' names."
            )
        elif 2 * len(unrecognised) > sum(map(bool, names)):  # the few matches are coincidences
            labels = [UNLABELLED] * len(names)
            notes.append(f"Names such as {examples} are not among the model's classes, so no labels are used.")
        elif unrecognised:
            notes.append(f"Images unlabelled because names such as {examples} match no one class: {len(unrecognised)}.")
        if by_position:
            source = f"{labelling.source}. Numbers are taken as the model's outputs, so 0 is {classes[0]!r}"
            labelling = replace(labelling, source=source)
        return replace(self.dataset(labelling, labels, notes), by_position=bool(by_position))

    def dataset(self, labelling: Labelling, labels: list[int], notes: Sequence[str] = ()) -> Dataset:
        count = len(labels) - labels.count(UNLABELLED)
        origin = f", from {labelling.source}" if count else ""
        source = f"Labels: {count:,} of {len(labels):,} images got one{origin}."
        every = [*self._files.notes(), *labelling.notes, *notes]
        return Dataset(self.names, self.pictures, self._splits, labels, every, source)

    def labelling(self, knows: Knows | None = None, key: Callable[[str], object] = class_key) -> Labelling:
        """Chooses how to read the labels. With no model, class folders are the first level that differs."""
        if self._digits:
            return Labelling("the MNIST-format files", self._digits)
        folders = max(self._folder_levels, key=lambda level: level.known(knows)) if knows else self._class_folders()
        if not (readings := from_tables(self._files)):
            return folders
        table = max(readings, key=lambda reading: reading.known(knows)) if knows else readings[0]
        return table if self._files.decisive else either(self._files, table, folders, knows, cache(key))

    def columns(self, headings: Sequence[str]) -> Labelling | None:
        return from_columns(self._files, headings)

    @cached_property
    def _splits(self) -> list[str | None]:
        """A column decides first, and then a table's name. But a train.csv may list every folder."""
        stated, named = dict[Picture, str | None](), dict[Picture, str | None]()
        for table in self._files.tables:
            split = self._files.split_of(table.path)
            for entry in table.entries:
                stated[entry.file] = stated.get(entry.file) or KEYWORDS.get(entry.split)
                named[entry.file] = named.get(entry.file) or split
        if not stated:
            return self._places[0]
        return [
            stated.get(file) or (folder if folder and named.get(file) in (None, "train") else named.get(file))
            for file, folder in zip(self._files.images, self._places[0], strict=True)
        ]

    @cached_property
    def _places(self) -> tuple[list[str | None], list[list[str]]]:
        has_table = any(file.suffix.lower() != ".txt" for file in self._files.candidates)
        return places([name.split("/")[:-1] for name in self.names], may_be_classes=not has_table)

    @cached_property
    def _folder_levels(self) -> list[Labelling]:
        """Each picture's folder at every depth below its split, and last the one that holds it."""
        paths = self._places[1]
        return [
            Labelling("class folders", [(path[depth],) if len(path) > max(depth, 0) else None for path in paths])
            for depth in (*range(max(map(len, paths))), -1)
        ]

    def _class_folders(self) -> Labelling:
        """Beside a training split, a folder such as `predictions` is no class."""
        splits = self._places[0]
        counted = [bool(split) for split in splits] if "train" in splits else [True] * len(splits)
        for level in self._folder_levels:
            if len(names := {name for name, counts in zip(level.firsts, counted, strict=True) if counts and name}) > 1:
                break
        return replace(level, labels=[own if own and own[0] in names else None for own in level.labels])


class LabelTable(Listing):
    """A table of labels for images that lie elsewhere. It is read as if images of these names lay beside it."""

    def __init__(self, path: Path, names: list[str]) -> None:
        if not path.is_file():
            raise TersaError(f"{path} is not a file. Pass a table with the columns `file` and `label`.")
        if path.suffix.lower() not in READERS:
            raise TersaError(f"{path} is not a table that Tersa reads. Save it as CSV.")
        images = [path.parent / name for name in names]
        self.path, self.names, self.pictures, self._digits = path, names, list(images), []
        self._files = LabelFiles(path.parent, images, [path], path)
        self._folder_levels = [Labelling("", [None] * len(names))]
