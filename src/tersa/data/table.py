"""labels.csv, as a spreadsheet saves it."""

import csv
import io
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tersa.data.images import SUFFIXES
from tersa.errors import TersaError

MAX_BYTES = 500_000_000
LABEL_HEADERS = ("label", "labels", "class", "class name", "classname", "category", "target")
SPLIT_HEADERS = ("split", "set", "subset", "partition")
PREVIEW_ROWS = 50


class Row(NamedTuple):
    label: str
    split: str  # empty if the table does not say


def read_table(table: Path, files: Sequence[Path]) -> tuple[dict[Path, Row], int]:
    """Each listed file's row, and how many rows name a file that is not among `files`."""
    lookup = _Lookup(table.parent, files)
    rows = _rows(table)
    first, column = next(
        (
            (index, column)
            for index, (_, row) in enumerate(rows)
            for column, cell in enumerate(row)
            if lookup.find(cell)
        ),
        (None, 0),
    )
    if first is None:
        raise TersaError(
            f"No row of {table} names an image in its folder. It needs a column of files and one of labels."
        )
    column = _file_column(rows[first : first + PREVIEW_ROWS], lookup)
    above = [row for _, row in rows[:first]]
    label_column = _label_column(table, above, [row for _, row in rows[first:]], column)
    columns = column, label_column, _headed(SPLIT_HEADERS, above, {column, label_column})
    labels: dict[Path, Row] = {}
    # Rows above the first match are titles, unless they too name an image.
    absent = sum(any(PurePosixPath(cell).suffix.lower() in SUFFIXES for cell in row) for row in above)
    for line, row in rows[first:]:
        name, label, split = (row[index] if index is not None and index < len(row) else "" for index in columns)
        found = lookup.find(name)
        if len(found) > 1:
            raise TersaError(f"{table}, line {line}: {name!r} could be {found[0]} or {found[1]}. Give its whole path.")
        absent += bool(name and not found)
        if found and label and (before := labels.setdefault(found[0], Row(label, _folded(split))).label) != label:
            raise TersaError(f"{table}, line {line}: {name!r} is both {before!r} and {label!r}. Keep one.")
    return labels, absent


def _rows(table: Path) -> list[tuple[int, list[str]]]:
    if table.stat().st_size > MAX_BYTES:
        raise TersaError(f"{table} is larger than {MAX_BYTES:,} bytes. Split the data set.")
    try:
        text = table.read_text(encoding="utf-8-sig")
        # Labels such as "tench, Tinca tinca" hold commas, so take the delimiter that splits the most lines.
        preview = text[:100_000].splitlines()[:PREVIEW_ROWS]
        delimiter = max("\t;|,", key=lambda d: sum(len(row) > 1 for row in csv.reader(preview, delimiter=d)))
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(map(str.strip, row))]
    except UnicodeDecodeError as error:
        raise TersaError(f'{table} is not UTF-8. Save it as "CSV UTF-8".') from error
    except csv.Error as error:
        raise TersaError(f"{table} is not valid CSV: {error}.") from error


def _file_column(rows: list[tuple[int, list[str]]], lookup: "_Lookup") -> int:
    """The column that names the most different files. Row numbers can pass for "1.jpg", so suffixes break ties."""

    def evidence(column: int) -> tuple[int, int]:
        names = {row[column] for _, row in rows if column < len(row) and lookup.find(row[column])}
        return len(names), sum("." in name for name in names)

    return max(range(len(rows[0][1])), key=evidence)


def _headed(names: Sequence[str], above: list[list[str]], taken: set[int]) -> int | None:
    """The column under the first of these headers that the table has."""
    for wanted in names:
        for row in reversed(above):
            headers = [cell.casefold().replace("_", " ") for cell in row]
            if headers.count(wanted) == 1 and len(row) > 1 and headers.index(wanted) not in taken:
                return headers.index(wanted)
    return None


def _label_column(table: Path, above: list[list[str]], rows: list[list[str]], file_column: int) -> int:
    if (headed := _headed(LABEL_HEADERS, above, {file_column})) is not None:
        return headed
    filled = {column for row in rows for column, cell in enumerate(row) if cell} - {file_column}
    if len(filled) != 1:
        raise TersaError(
            f"{table} has {len(filled)} columns beside the file names. Head one of them `label`, "
            "and put quotes around labels that hold commas."
        )
    return filled.pop()


class _Lookup:
    """Finds files by their path or any tail of it, whatever the case, the slashes or a missing suffix."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.by_name: dict[str, list[tuple[tuple[str, ...], Path]]] = defaultdict(list)
        for file in files:
            relative = file.relative_to(root)
            for parts in {_parts(str(relative)), _parts(str(relative.with_suffix("")))}:
                for start in range(len(parts)):
                    self.by_name["/".join(parts[start:])].append((parts, file))

    def find(self, cell: str) -> list[Path]:
        parts = _parts(cell)
        candidates = self.by_name.get("/".join(parts), [])
        if candidates:
            return [file for whole, file in candidates if whole == parts] or [file for _, file in candidates[:2]]
        # A path from another machine ends in the whole of ours.
        for start in range(1, len(parts)):
            if found := [
                file for whole, file in self.by_name.get("/".join(parts[start:]), []) if whole == parts[start:]
            ]:
                return found
        return []


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(_folded(path).replace("\\", "/")).parts


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()
