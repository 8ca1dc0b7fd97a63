"""What lies at a path, and where its labels come from: class folders, tables, or MNIST-format files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from tersa.data.classes import WHOLE_NUMBER, ClassNames, class_key
from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.images import SUFFIXES, find_files, only_images
from tersa.data.label_files import TABLE_SUFFIXES, LabelFiles
from tersa.data.mnist import find_mnist, read_mnist
from tersa.data.rows import READERS
from tersa.data.splits import KEYWORDS, places
from tersa.data.table import Table, TwoReadings
from tersa.errors import TersaError
from tersa.models.picture import Picture

MOST_DESCRIBED = 3

Knows = Callable[[str], bool]  # whether a label means something to the model


@dataclass(frozen=True)
class Labelling:
    """One way to read the labels, in the data's own words."""

    source: str
    labels: list[tuple[str, ...] | None]  # None where it does not list the picture
    lines: dict[int, str] = field(default_factory=dict)  # where a picture got a second label
    notes: tuple[str, ...] = ()

    @cached_property
    def firsts(self) -> list[str | None]:
        return [own[0] if own else None for own in self.labels]

    @property
    def numbered(self) -> bool:
        return all(WHOLE_NUMBER.fullmatch(name) for name in set(self.firsts) if name)

    def single(self) -> list[str | None]:
        for index, line in self.lines.items():
            first, second, *_ = self.labels[index] or ()
            raise TersaError(
                f"{line} is both {first!r} and {second!r}. Keep one or, if the model gives several labels per image, "
                "pass --task multilabel."
            )
        return self.firsts

    def known(self, knows: Knows) -> int:
        return sum(name is not None and knows(name) for name in self.firsts)

    def mostly(self, knows: Knows) -> bool:
        return 2 * self.known(knows) > sum(map(bool, self.firsts))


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
        root, images, others = path.parent if path.is_file() else path, list[Path](), list[Path]()
        chosen = path if path.is_file() and path.suffix.lower() in READERS else None
        if not self.pictures:
            files = [path] if path.is_file() and not chosen else find_files(root, SUFFIXES | TABLE_SUFFIXES)
            images = files if files == [path] and not chosen else only_images(root, files)
            others = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES and file.is_file()]
            self.names, self.pictures = [image.relative_to(root).as_posix() for image in images], list(images)
        self._files = LabelFiles(root, images, others, chosen)

    def matched(self, classes: Sequence[str] | None) -> Dataset:
        """With the labels matched to `classes` by name. With no classes, none is read."""
        if classes is None:
            return Dataset(self.names, self.pictures, self._places[0], [UNLABELLED] * len(self.names), [])
        known = ClassNames(classes)
        index = cache(known.index)
        labelling = self.labelling(lambda name: index(name) is not None, index)
        names, notes = labelling.single(), []
        labels = [UNLABELLED if name is None or (label := index(name)) is None else label for name in names]
        positions = {int(number[1]) for name in set(names) if name and (number := WHOLE_NUMBER.fullmatch(name))}
        by_position = labelling.numbered and known.indices and not set(names) & set(classes)
        strangers = [name for name, label in zip(names, labels, strict=True) if name and label == UNLABELLED]
        examples = ", ".join(map(repr, sorted(set(strangers))[:3]))
        if known.indices and positions and min(positions) > 0 and max(positions) == len(classes):
            labels = [UNLABELLED] * len(names)
            notes.append(
                f"The class numbers run up to {len(classes)}, and the model's from 0 to {len(classes) - 1}. Either "
                "they count from 1, or one is a class that it lacks, so no labels are used. Use the classes' names."
            )
        elif 2 * len(strangers) > sum(map(bool, names)):  # the few matches are coincidences
            labels = [UNLABELLED] * len(names)
            notes.append(f"Names such as {examples} are not among the model's classes, so no labels are used.")
        elif strangers:
            notes.append(f"Images unlabelled because names such as {examples} match no one class: {len(strangers)}.")
        if by_position:
            source = f"{labelling.source}. Numbers are taken as the model's outputs, so 0 is {classes[0]!r}"
            labelling = replace(labelling, source=source)
        return self.dataset(labelling, labels, notes)

    def dataset(self, labelling: Labelling, labels: list[int], notes: Sequence[str] = ()) -> Dataset:
        count = len(labels) - labels.count(UNLABELLED)
        source = f"Labels: {count:,} of {len(labels):,} images got one" + (
            f", from {labelling.source}." if count else "."
        )
        every = [*self._table_notes(), *labelling.notes, *notes]
        return Dataset(self.names, self.pictures, self._splits, labels, every, source)

    def labelling(self, knows: Knows | None = None, key: Callable[[str], object] = class_key) -> Labelling:
        """With no model to know the labels, class folders are the first level at which folders differ."""
        if self._digits:
            return Labelling("the MNIST-format files", self._digits)
        folders = max(self._folder_levels, key=lambda level: level.known(knows)) if knows else self._class_folders()
        if not (readings := self._tabled):
            return folders
        table = max(readings, key=lambda reading: reading.known(knows)) if knows else readings[0]
        return table if self._files.decisive else self._either(table, folders, knows, cache(key))

    def columns(self, headings: Sequence[str]) -> Labelling | None:
        """From tables that have a column for each of these names: the cells, in that order."""
        known, labels, sources = ClassNames(headings), dict[Path, tuple[str, ...]](), []
        for table in self._files.tables:
            found = {
                known.index(name): column for column, name in enumerate(table.header) if column != table.file_column
            }
            if found.keys() >= set(range(len(headings))):
                columns = [found[index] for index in range(len(headings))]
                for entry in table.entries:
                    cells = tuple("".join(entry.cells[column : column + 1]) for column in columns)
                    if labels.setdefault(entry.file, cells) != cells:
                        raise TersaError(f"{table.path}, line {entry.line}: {entry.file.name} has other values above.")
                sources.append(f"{self._files.name(table.path)} ({table.described(columns)})")
        return Labelling(_joined(sources), [labels.get(file) for file in self._files.images]) if sources else None

    def _either(
        self, table: Labelling, folders: Labelling, knows: Knows | None, key: Callable[[str], object]
    ) -> Labelling:
        """For a table that was only found, beside folders that may be classes."""
        pairs = {(key(a), key(b)) for a, b in zip(table.firsts, folders.firsts, strict=True) if a and b}
        stated, placed = {a for a, _ in pairs}, {b for _, b in pairs}
        if table.lines and knows and table.mostly(knows):  # several labels an image, which no folder can give
            return table
        if knows and folders.mostly(knows) and not table.mostly(knows):
            return replace(folders, notes=(f"The labels of {table.source} are not the model's, and were not used.",))
        if len(placed) > 1 and (not knows or folders.mostly(knows)):
            same_groups = len(pairs) == len(stated) == len(placed)
            if all(a == b for a, b in pairs):
                return replace(folders, source=f"{folders.source}, with which {table.source} agrees")
            if same_groups and table.numbered and not folders.numbered:
                return replace(folders, source=f"{folders.source}, which name the class numbers of {table.source}")
            if stated & placed or knows or not (same_groups or all(one.states_labels for one in self._labelled)):
                raise TwoReadings(
                    f"The labels could come from {folders.source} or from {table.source}, and these disagree. To use "
                    f"the table, pass it in place of {self.path}, or name it labels.csv. To use the folders, "
                    "move the table out."
                )
        # One split may have a table, and another class folders.
        names = {key(name) for name in set(table.firsts) if name}
        filled = [
            (folder,) if own is None and folder and not folder.isdecimal() and key(folder) in names else own
            for own, folder in zip(table.labels, folders.firsts, strict=True)
        ]
        return table if filled == table.labels else Labelling(f"{table.source} and {folders.source}", filled)

    @cached_property
    def _labelled(self) -> list[Table]:
        """The tables that have labels. The others can still give splits."""
        tables = []
        for table in self._files.tables:
            try:
                if table.label_columns:
                    tables.append(table)
                elif table.header[1:] or self._files.decisive or not self._files.split_of(table.path):
                    self._files.unused[table.path] = "It has no column of labels. Head that column `label`."
            except TersaError as error:
                self._files.give_up(table.path, error)
        return tables

    @cached_property
    def _tabled(self) -> list[Labelling]:
        """What the tables say: with the names from a list of classes, if there is one, and as it stands."""
        if not (tables := self._labelled):
            return []
        labels, owners, lines = dict[Path, tuple[str, ...]](), dict[Path, Table](), dict[Path, str]()
        for table in tables:
            for entry in table.entries:
                before, own = labels.get(file := entry.file, ()), table.labels(entry)
                labels[file] = tuple(dict.fromkeys(before + own))
                if own and (owner := owners.setdefault(file, table)) is not table and labels[file] != before:
                    raise TwoReadings(
                        f"{file} is {before[0]!r} in {owner.path}, and {labels[file][-1]!r} in {table.path}. "
                        "Pass the right table in place of the folder."
                    )
                if len(labels[file]) > 1:
                    lines.setdefault(file, f"{table.path}, line {entry.line}: {entry.cells[table.file_column]!r}")
        images = self._files.images
        source = _joined([f"{self._files.name(one.path)} ({one.described(one.label_columns)})" for one in tables])
        plain = Labelling(
            source, list(map(labels.get, images)), {n: lines[file] for n, file in enumerate(images) if file in lines}
        )
        if not (plain.numbered and (listed := self._files.class_list(tables[0]))):
            return [plain]
        return [_renamed(plain, self._files.name(listed[0]), listed[1]), plain]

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

    def _table_notes(self) -> list[str]:
        tables, name = self._files.tables, self._files.name
        notes = [
            f"Rows of {name(one.path)} that name no image in its folder: {one.absent}." for one in tables if one.absent
        ]
        if strange := sorted({entry.split for table in tables for entry in table.entries} - {"", *KEYWORDS}):
            notes.append(f"The table's split {strange[0]!r} is not train, val or test, so it is ignored.")
        return notes + self._files.notes()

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


def _renamed(numbers: Labelling, file: str, names: dict[int, str]) -> Labelling:
    def name(label: str) -> str:
        if not (number := WHOLE_NUMBER.fullmatch(label)) or int(number[1]) not in names:
            raise TwoReadings(
                f"{file} names the classes {min(names, default=0)} to {max(names, default=0)}, but "
                f"{numbers.source} has a class {label}. Either the list lacks it, or the numbers count from 1. "
                "Put each number before its name."
            )
        return names[int(number[1])]

    labels = [own and tuple(map(name, own)) for own in numbers.labels]
    return replace(numbers, source=f"{numbers.source}, with the names in {file}", labels=labels)


def _joined(sources: list[str]) -> str:
    more = len(sources) - MOST_DESCRIBED
    return " and ".join(sources[:MOST_DESCRIBED] + [f"{more} more tables"] * (more > 0))
