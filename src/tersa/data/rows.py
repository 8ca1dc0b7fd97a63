"""The rows of a CSV file as a spreadsheet saves it, of JSON Lines or Parquet, or of a list with spaces in it."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any

from tersa.data.images import SUFFIXES
from tersa.errors import TersaError, first_line

MAX_BYTES = 500_000_000
PREVIEW_ROWS = 50
# A file's name may hold spaces, so it runs up to its suffix.
LISTED = re.compile(rf'"?(.+?(?:{"|".join(map(re.escape, sorted(SUFFIXES)))}))"?(?:\s+(.*))?', re.IGNORECASE)
EXPONENT = re.compile(r"\d(\.\d+)?[eE]\+0\d")

Rows = list[tuple[int, list[str]]]  # each with its first line's number
Finds = Callable[[str], object]  # whether a cell names an image


def _check_size(table: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise TersaError(f"{table} is larger than {MAX_BYTES:,} bytes. Split the data set.")


def read_text(table: Path) -> str:
    """Reads a table of UTF-8."""
    _check_size(table, table.stat().st_size)
    try:
        return table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TersaError(f'{table} is not UTF-8. Save it as UTF-8, or as "CSV UTF-8".') from error


def read_rows(table: Path, finds: Finds) -> Rows:
    """Reads the rows that are not empty, with their cells stripped."""
    rows = READERS[table.suffix.lower()](table, finds)
    return [(line, [_plain(cell.strip()) for cell in row]) for line, row in rows if any(map(str.strip, row))]


def _plain(cell: str) -> str:
    """NumPy's savetxt writes the class 12 as 1.200000e+01."""
    return str(int(float(cell))) if EXPONENT.fullmatch(cell) and float(cell).is_integer() else cell


def _separated(table: Path, finds: Finds) -> Rows:
    """Labels such as "tench, Tinca tinca" hold separators too, so the right one is that which sets the images apart."""

    def read(delimiter: str) -> Iterator[tuple[int, list[str]]]:
        reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
        for row in reader:
            yield line, row
            line = reader.line_num + 1

    def fit(delimiter: str) -> tuple[int, ...]:
        rows = [[cell.strip() for cell in row] for _, row in islice(read(delimiter), PREVIEW_ROWS) if len(row) > 1]
        return sum(any(map(finds, row)) for row in rows), len(rows), sum(bool(finds(row[0])) for row in rows)

    text = read_text(table)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter = max("\t;|,", key=fit)
    rows = list(read(delimiter))
    for line, row in rows:
        inside = (part.split(delimiter) for cell in row for part in cell.split("\n")[1:] if delimiter in part)
        if any(finds(cell.strip(' "')) for cells in inside for cell in cells):
            raise TersaError(f"{table}, line {line}: a quote opens here, and takes in later rows. Close or remove it.")
    return rows


def _spaced(table: Path, finds: Finds) -> Rows:
    """Caffe's lists. A text file with tabs or commas between its columns is read as CSV."""
    lines = [line.strip() for line in read_text(table).split("\n")]
    preview = [line for line in lines[:PREVIEW_ROWS] if line]
    delimited = [line for line in preview if "\t" in line or (re.search("[,;|]", line) and not _starts_with_file(line))]
    if 2 * len(delimited) > len(preview):
        return _separated(table, finds)
    rows = []
    for number, line in enumerate(lines, 1):
        match = LISTED.fullmatch(line)
        name, rest = match.groups("") if match else [*line.split(None, 1), "", ""][:2]
        several = re.fullmatch(r"[\d\s.e+-]+", rest)
        rows.append((number, [name, *(rest.split() if several else [rest.strip('"')])]))
    return rows


def _starts_with_file(line: str) -> bool:
    match = LISTED.fullmatch(line)
    return bool(match and match[2])


def _json_lines(table: Path, _: Finds) -> Rows:
    entries = []
    for number, line in enumerate(read_text(table).split("\n"), 1):
        try:
            entries += [(number, {**json.loads(line)})] if line.strip() else []
        except (ValueError, RecursionError, TypeError) as error:
            raise TersaError(
                f'{table}, line {number}: it is not one JSON object, as in {{"file_name": ...}}.'
            ) from error
    return _from_entries(entries)


def _parquet(table: Path, _: Finds) -> Rows:
    """Hugging Face keeps the names of a column's class numbers in the file's metadata."""
    import pyarrow.parquet  # slow to import

    try:
        file = pyarrow.parquet.ParquetFile(table)
        about = file.metadata
        _check_size(table, sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups)))
        entries, stated = file.read().to_pylist(), json.loads((about.metadata or {}).get(b"huggingface", "{}"))
        for key, feature in stated.get("info", {}).get("features", {}).items():
            if isinstance(feature, dict) and (names := dict(enumerate(feature.get("names", ())))):
                entries = [entry | {key: names.get(entry[key])} for entry in entries]
    except (pyarrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise TersaError(f"{table} is not valid Parquet ({first_line(error)[:120]}). Save it again.") from error
    return _from_entries(list(enumerate(entries, 1)))


def _from_entries(entries: list[tuple[int, dict[str, Any]]]) -> Rows:
    """The keys become a header. A list of labels becomes a row for each."""
    header, rows = list(dict.fromkeys(key for _, entry in entries for key in entry)), []
    for number, entry in entries:
        lists = [key for key in header if isinstance(entry.get(key), list) and re.search("label|class|categor", key)]
        columns = ((entry[key] or [None]) if key in lists[:1] else [entry.get(key)] for key in header)
        rows += [(number, list(map(_cell, row))) for row in product(*columns)]
    return [(0, header), *rows]


def _cell(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)


READERS: dict[str, Callable[[Path, Finds], Rows]] = {
    ".csv": _separated,
    ".tsv": _separated,
    ".txt": _spaced,
    ".jsonl": _json_lines,
    ".parquet": _parquet,
}
