"""The rows of a CSV file as a spreadsheet saves it, of JSON Lines, or of a list with spaces between its columns."""

import csv
import io
import json
import re
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

from tersa.data.images import SUFFIXES
from tersa.errors import TersaError

MAX_BYTES = 500_000_000
PREVIEW_ROWS = 50
# A file's name may hold spaces, so it runs up to its suffix.
LISTED = re.compile(rf'"?(.+?(?:{"|".join(map(re.escape, sorted(SUFFIXES)))}))"?(?:\s+(.*))?', re.IGNORECASE)
EXPONENT = re.compile(r"\d(\.\d+)?[eE]\+0\d")

Rows = list[tuple[int, list[str]]]  # each with its line's number


def read_text(table: Path) -> str:
    if table.stat().st_size > MAX_BYTES:
        raise TersaError(f"{table} is larger than {MAX_BYTES:,} bytes. Split the data set.")
    try:
        return table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TersaError(f'{table} is not UTF-8. Save it as UTF-8, or as "CSV UTF-8".') from error


def read_rows(table: Path) -> Rows:
    try:
        rows = READERS[table.suffix.lower()](table, read_text(table))
    except csv.Error as error:
        raise TersaError(f"{table} is not valid CSV: {error}.") from error
    return [(line, [_plain(cell.strip()) for cell in row]) for line, row in rows if any(map(str.strip, row))]


def _plain(cell: str) -> str:
    """NumPy's savetxt writes the class 12 as 1.200000e+01."""
    return str(int(float(cell))) if EXPONENT.fullmatch(cell) and float(cell).is_integer() else cell


def _separated(_: Path, text: str) -> Rows:
    # Labels such as "tench, Tinca tinca" hold commas, so take the delimiter that splits the most lines.
    preview = text[:100_000].splitlines()[:PREVIEW_ROWS]
    delimiter = max("\t;|,", key=lambda d: sum(len(row) > 1 for row in csv.reader(preview, delimiter=d)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, row) for row in reader]


def _spaced(table: Path, text: str) -> Rows:
    """Caffe's lists. A text file with tabs or commas between its columns is read as CSV."""
    lines = [line.strip() for line in text.split("\n")]
    preview = [line for line in lines[:PREVIEW_ROWS] if line]
    delimited = [line for line in preview if "\t" in line or (re.search("[,;|]", line) and not _starts_with_file(line))]
    if 2 * len(delimited) > len(preview):
        return _separated(table, text)
    rows = []
    for number, line in enumerate(lines, 1):
        name, rest = match.groups("") if (match := LISTED.fullmatch(line)) else [*line.split(None, 1), "", ""][:2]
        several = re.fullmatch(r"[\d\s.e+-]+", rest)
        rows.append((number, [name, *(rest.split() if several else [rest.strip('"')])]))
    return rows


def _starts_with_file(line: str) -> bool:
    return bool((match := LISTED.fullmatch(line)) and match[2])


def _json_lines(table: Path, text: str) -> Rows:
    """The keys become a header. A list of labels becomes a row for each."""
    entries = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            entries += [(number, {**json.loads(line)})] if line.strip() else []
        except (ValueError, RecursionError, TypeError) as error:
            raise TersaError(
                f'{table}, line {number}: it is not one JSON object, as in {{"file_name": ...}}.'
            ) from error
    header, rows = list(dict.fromkeys(key for _, entry in entries for key in entry)), []
    for number, entry in entries:
        lists = [key for key in header if isinstance(entry.get(key), list) and re.search("label|class|categor", key)]
        columns = ((entry[key] or [None]) if key in lists[:1] else [entry.get(key)] for key in header)
        rows += [(number, list(map(_cell, row))) for row in product(*columns)]
    return [(0, header), *rows]


def _cell(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


READERS: dict[str, Callable[[Path, str], Rows]] = {
    ".csv": _separated,
    ".tsv": _separated,
    ".txt": _spaced,
    ".jsonl": _json_lines,
}
