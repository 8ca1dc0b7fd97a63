"""A table of labels: which column holds the files, and which the labels. A header decides before the contents do."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tersa.data.images import SUFFIXES
from tersa.data.lookup import Lookup, folded
from tersa.data.rows import PREVIEW_ROWS, Rows, read_rows
from tersa.data.splits import KEYWORDS, split_within, words_of
from tersa.errors import TersaError

# Without case, spaces or underscores. Of two in one table, the earlier wins.
FILE_HEADERS = (
    *("filename", "file", "filepath", "path", "imagepath", "imgpath", "imagefile", "imagefilename", "image", "img"),
    *("imagename", "imgname", "imageid", "imgid", "filenames", "filepaths", "files", "images", "fname", "photo"),
)
ID_HEADERS = "id", "idcode", "name"
LABEL_HEADERS = (
    *("label", "labels", "class", "classname", "category", "target", "labelname", "classes", "tags"),
    *("classid", "labelid", "categoryid", "classindex"),
)
SPLIT_HEADERS = "split", "set", "subset", "partition", "dataset"
ROW_NUMBERS = "", "unnamed", "index", "row"  # as pandas and R head them; also level_0 and so on
NOT_LABELS = "text", "caption", "prompt", "description", "url", "width", "height", "fold", "mask", "maskpath"
BINARY = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
ONE_HOT_TABLE, NO_CLASS = "_classes.csv", "unlabeled"  # Roboflow's


class TwoReadings(TersaError):
    """Stops a job even if the labels are optional."""


class Entry(NamedTuple):
    line: int
    file: Path
    cells: list[str]
    split: str  # as the table words it; empty if it does not say

    def cell(self, column: int) -> str:
        return _cell(self.cells, column)


class Table:
    def __init__(self, path: Path, lookup: Lookup) -> None:
        self.path, self.lookup = path, lookup
        rows = read_rows(path, lookup.find)
        first = self._first_entry(rows)
        self.header, self.absent = _opening(rows, first)  # the count is of the rows that name no image
        body = [(line, row) for line, row in rows[first:] if row != self.header]
        if self._lacks_first_heading(body):
            self.header = ["", *self.header]
        self.file_column = self._file_column(body)
        self.split_column = self._split_column(body)
        self.entries = list(self._entries(body))

    def name_of(self, column: int) -> str:
        heading = _cell(self.header, column)
        return repr(heading) if heading else str(column + 1)

    @cached_property
    def label_columns(self) -> list[int]:
        """One, or one per class. None at all if the table lists only files."""
        filled = {column for entry in self.entries for column, cell in enumerate(entry.cells) if cell}
        others = sorted(filled - {self.file_column, self.split_column})
        named = [column for column in others if _cell(self.header, column) and not self._numbers_rows(column)]
        binary = [c for c in named if all(folded(entry.cell(c)) in {"", *BINARY} for entry in self.entries)]
        headed = self._headed(LABEL_HEADERS, others)
        if len(binary) > 1 and (headed is None or headed in binary):
            one_each = all(sum(_is_set(entry, column) for column in binary) == 1 for entry in self.entries)
            if one_each or (binary == named and (headed is None or self.path.name.casefold() == ONE_HOT_TABLE)):
                return binary
        if headed is not None:
            return [headed]
        if self._headed(LABEL_HEADERS, range(len(self.header))) not in (None, self.file_column):  # which is empty
            return []
        if self.path.name.casefold() == ONE_HOT_TABLE and len(named) > 1:
            line, cell = next(
                (e.line, x) for e in self.entries for c in named if (x := e.cell(c)) and folded(x) not in BINARY
            )
            raise TersaError(f"{self.path}, line {line}: {cell!r} is neither 0 nor 1. Correct it.")
        unnamed = [column for column in others if not self.header or column > self.file_column]
        others = [c for c in (named or unnamed) if not self._is((*NOT_LABELS, *FILE_HEADERS, "id"), c)]
        if len(others) > 1:
            raise TersaError(
                f"{self.path} has {len(others)} columns that could hold the labels: "
                f"{', '.join(map(self.name_of, others[:8]))}. Head one of them `label`, and put quotes around labels "
                "that hold commas."
            )
        return others

    @property
    def states_labels(self) -> bool:
        """Whether its form shows that it holds labels, and not some other fact about each image."""
        return not self.header or len(self.label_columns) > 1 or self._is(LABEL_HEADERS, self.label_columns[0])

    def labels(self, entry: Entry) -> tuple[str, ...]:
        if len(columns := self.label_columns) == 1:
            label = entry.cell(columns[0])
            return (label,) if label else ()
        return tuple(self.header[c] for c in columns if _is_set(entry, c) and folded(self.header[c]) != NO_CLASS)

    def described(self, columns: Sequence[int]) -> str:
        held = f"column {self.name_of(columns[0])}" if len(columns) == 1 else f"{len(columns)} columns, one per class"
        return f"files in column {self.name_of(self.file_column)}, labels in {held}"

    def _first_entry(self, rows: Rows) -> int:
        """A header may read like a file's name, as `image` does beside image.png."""
        headed = False
        for index, (_, row) in enumerate(rows):
            is_header = not headed and index < PREVIEW_ROWS and _is_header(row, rows[index + 1 : index + PREVIEW_ROWS])
            if any(map(self.lookup.find, row)) and not is_header:
                return index
            headed = headed or (is_header and sum(map(bool, row)) > 1)
        raise TersaError(
            f"No row of {self.path} names an image in its folder. It needs a column of files and one of labels."
        )

    def _lacks_first_heading(self, body: Rows) -> bool:
        """R numbers the rows, and gives that column no heading at all."""
        width = len(self.header) + 1
        numbered = all(len(row) == width and row[0] == str(number) for number, (_, row) in enumerate(body, 1))
        return width > 2 and numbered and any(self.lookup.find(row[1]) for _, row in body[:PREVIEW_ROWS])

    def _file_column(self, body: Rows) -> int:
        """Row numbers and class numbers can pass for "1.jpg"."""
        preview = [row for _, row in body[:PREVIEW_ROWS]]
        columns = range(max(map(len, preview)))
        found = {c: {cell for row in preview if self.lookup.find(cell := _cell(row, c))} for c in columns}
        naming = [column for column in columns if found[column]]
        whole_names = [column for column in naming if any(map(_has_suffix, found[column]))]
        for candidates in whole_names, naming:
            if (headed := self._headed(FILE_HEADERS, candidates)) is not None:
                return headed
        if not whole_names and (headed := self._headed(FILE_HEADERS, columns)) is not None:
            return headed
        plain = [c for c in naming if not (self.header and (self._numbers_rows(c) or self._is(LABEL_HEADERS, c)))]
        if not (whole_names or plain) and (stated := self._names_of_absent_files(preview)) is not None:
            return stated
        candidates = whole_names or [c for c in naming if self._is(ID_HEADERS, c)] or plain or naming
        if len(candidates) == 1:
            return candidates[0]
        files = {column: len(self._files_in(body, column)) for column in candidates}
        best, other = sorted(candidates, key=lambda column: -files[column])[:2]
        differ = any(self.lookup.find(_cell(row, best)) != self.lookup.find(_cell(row, other)) for _, row in body)
        if differ and files[other] > max(files[best] / 2, 1):
            raise TwoReadings(
                f"{self.path}: the files could be in column {self.name_of(min(best, other))} or in column "
                f"{self.name_of(max(best, other))}. Head the right one `file`, and the labels `label`."
            )
        return best

    def _names_of_absent_files(self, preview: list[list[str]]) -> int | None:
        """Where only row numbers or labels pass for files: another column that the header gives to them."""
        columns = [column for column in range(len(self.header)) if not self._numbers_rows(column)]
        if (headed := self._headed(ID_HEADERS, columns)) is not None:
            return headed
        others = [c for c in columns if not self._is((*LABEL_HEADERS, *SPLIT_HEADERS, *NOT_LABELS), c)]
        distinct = [c for c in others if len({_cell(row, c) for row in preview}) == len(preview) > 1]
        counting = [row[0] for row in preview] in ([str(n + start) for n in range(len(preview))] for start in (0, 1))
        if distinct and counting and len(columns) > 1:
            raise TwoReadings(
                f"{self.path}: column 1 could number the rows or name the files, and column "
                f"{self.name_of(distinct[0])} could name files that are not here. Head the right one `file`."
            )
        return None

    def _files_in(self, body: Rows, column: int) -> set[str]:
        return set(filter(self.lookup.find, {_cell(row, column) for _, row in body}))

    def _split_column(self, body: Rows) -> int | None:
        column = self._headed(SPLIT_HEADERS, [c for c in range(len(self.header)) if c != self.file_column])
        if column is not None and self._is(["dataset"], column):  # which may as well say where an image came from
            return column if all(folded(_cell(row, column)) in KEYWORDS for _, row in body) else None
        return column

    def _entries(self, body: Rows) -> Iterator[Entry]:
        named = False
        for line, row in body:
            name, split = _cell(row, self.file_column), folded(_cell(row, self.split_column))
            if len(found := self.lookup.find(name)) > 1 and split in KEYWORDS:
                found = [file for file in found if in_split(file, self.path.parent, KEYWORDS[split])] or found
            if len(found) > 1:
                raise TwoReadings(
                    f"{self.path}, line {line}: {name!r} could be {found[0]} or {found[1]}. Give its whole path."
                )
            self.absent += not found
            named = named or bool(found)
            yield from (Entry(line, file, row, split) for file in found)
        if not named:
            raise TersaError(f"No row of {self.path} names an image in column {self.name_of(self.file_column)}.")

    def _headed(self, headings: Sequence[str], columns: Sequence[int]) -> int | None:
        """The one of these columns that is under the first of these headings."""
        under = ([column for column in columns if self._is([heading], column)] for heading in headings)
        return next((found[0] for found in under if len(found) == 1), None)

    def _numbers_rows(self, column: int) -> bool:
        return self._is(ROW_NUMBERS, column) or bool(re.fullmatch(r"level_\d+", _cell(self.header, column)))

    def _is(self, headings: Sequence[str], column: int) -> bool:
        heading = _cell(self.header, column)
        return _heading(heading) in headings and not heading.isdecimal()


def in_split(file: Path, folder: Path, split: str) -> bool:
    """Whether a file lies in that split of the folder."""
    return split in map(split_within, file.parts[len(folder.parts) : -1])


def _opening(rows: Rows, first: int) -> tuple[list[str], int]:
    """Of the rows above the first that names an image: the header, and how many are neither that nor a title."""
    below = [row for _, row in rows[first : first + PREVIEW_ROWS]]
    values = {pair for row in below for pair in enumerate(row) if pair[1]}

    def is_entry(index: int) -> bool:
        row = rows[index][1]
        if any(map(_has_suffix, row)):
            return True
        is_header = row in below or _is_header(row, rows[first : first + PREVIEW_ROWS])
        return not (is_header or values.isdisjoint(enumerate(row)))

    def rank(index: int) -> tuple[int, ...]:
        row = rows[index][1]
        return _known(row), sum(map(bool, row)), not any(map(str.isdecimal, row))

    above = range(min(first, PREVIEW_ROWS))
    start = next(filter(is_entry, above), first)
    others = [index for index in above if index < start or (_known(rows[index][1]) and not is_entry(index))]
    if (header := max(others, key=rank, default=None)) is None:
        return [], first
    return rows[header][1], first - sum(index <= header for index in others)


def _is_header(row: list[str], below: Rows) -> bool:
    if any(map(_has_suffix, row)) or not below:
        return False
    unnamed = row[1:] if row[0] == "" else row  # pandas numbers the columns that have no names
    if unnamed == list(map(str, range(len(unnamed)))) and (unnamed != row or any(map(_has_suffix, below[0][1]))):
        return True
    # A class may be called "target", but then it comes again.
    again = {cell for _, later in below if later != row for cell in later}
    return any(
        cell.isascii() and _known([cell]) and cell not in again and not any(map(str.isdigit, cell)) for cell in row
    )


def _known(row: list[str]) -> bool:
    return sum(map(bool, row)) > (len(row) > 1) and not {*FILE_HEADERS, *ID_HEADERS, *LABEL_HEADERS}.isdisjoint(
        map(_heading, row)
    )


def _heading(cell: str) -> str:
    return "".join(words_of(folded(cell)))


def _has_suffix(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in SUFFIXES


def _is_set(entry: Entry, column: int) -> bool:
    return BINARY.get(folded(entry.cell(column)), False)


def _cell(row: list[str], column: int | None) -> str:
    return row[column] if column is not None and column < len(row) else ""
