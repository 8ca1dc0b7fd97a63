"""The ways to read a data set's labels, and the choice between a table and class folders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from tersa.data.classes import WHOLE_NUMBER, ClassNames
from tersa.data.label_files import LabelFiles
from tersa.data.table import Table, TwoReadings
from tersa.errors import TersaError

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


def from_tables(files: LabelFiles) -> list[Labelling]:
    """What the tables say: with the names from a list of classes, if there is one, and as it stands."""
    if not (tables := files.labelled):
        return []
    labels, owners, lines = dict[Path, tuple[str, ...]](), dict[Path, Table](), dict[Path, str]()
    for table in tables:
        for entry in table.entries:
            file = entry.file
            before, own = labels.get(file, ()), table.labels(entry)
            labels[file] = tuple(dict.fromkeys(before + own))
            if own and (owner := owners.setdefault(file, table)) is not table and labels[file] != before:
                raise TwoReadings(
                    f"{file} is {before[0]!r} in {owner.path}, and {labels[file][-1]!r} in {table.path}. "
                    "Pass the right table in place of the folder."
                )
            if len(labels[file]) > 1:
                lines.setdefault(file, f"{table.path}, line {entry.line}: {entry.cells[table.file_column]!r}")
    images = files.images
    source = _joined([f"{files.name(one.path)} ({one.described(one.label_columns)})" for one in tables])
    plain = Labelling(
        source, list(map(labels.get, images)), {n: lines[file] for n, file in enumerate(images) if file in lines}
    )
    if not (plain.numbered and (listed := files.class_list(tables[0]))):
        return [plain]
    return [_renamed(plain, files.name(listed[0]), listed[1]), plain]


def from_columns(files: LabelFiles, headings: Sequence[str]) -> Labelling | None:
    """Reads the cells of tables that have a column for each of these names, in that order."""
    known, labels, sources = ClassNames(headings), dict[Path, tuple[str, ...]](), []
    for table in files.tables:
        found = {known.index(name): column for column, name in enumerate(table.header) if column != table.file_column}
        if found.keys() >= set(range(len(headings))):
            columns = [found[index] for index in range(len(headings))]
            for entry in table.entries:
                cells = tuple(map(entry.cell, columns))
                if labels.setdefault(entry.file, cells) != cells:
                    raise TersaError(f"{table.path}, line {entry.line}: {entry.file.name} has other values above.")
            sources.append(f"{files.name(table.path)} ({table.described(columns)})")
    return Labelling(_joined(sources), [labels.get(file) for file in files.images]) if sources else None


def either(
    files: LabelFiles, table: Labelling, folders: Labelling, knows: Knows | None, key: Callable[[str], object]
) -> Labelling:
    """Chooses between a table that was only found, and the folders beside it that may be classes."""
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
        if stated & placed or knows or not (same_groups or all(one.states_labels for one in files.labelled)):
            raise TwoReadings(
                f"The labels could come from {folders.source} or from {table.source}, and these disagree. To use "
                f"the table, pass it in place of {files.root}, or name it labels.csv. To use the folders, "
                "move the table out."
            )
    # One split may have a table, and another class folders.
    names = {key(name) for name in set(table.firsts) if name}
    filled = [
        (folder,) if own is None and folder and not folder.isdecimal() and key(folder) in names else own
        for own, folder in zip(table.labels, folders.firsts, strict=True)
    ]
    return table if filled == table.labels else Labelling(f"{table.source} and {folders.source}", filled)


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
