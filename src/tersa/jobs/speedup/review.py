"""review.csv: the images whose labels could certify a faster model."""

import re
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path

from tersa.data.dataset import UNLABELLED, Dataset
from tersa.deploy.atomic import write_file
from tersa.report.rows import csv_line
from tersa.report.tables import spreadsheet_cell

REVIEW = "review.csv"


def review_table(names: Sequence[str], given: Dataset | None, classes: Sequence[str]) -> bytes:
    """The rows to fill in come first. Those of --labels follow, so that one file holds all of the labels."""
    if not names:
        return b""
    known = zip(given.names, given.labels, strict=True) if given else []
    rows = dict.fromkeys(names, "") | {
        name: _class(classes, n) for name, n in known if n != UNLABELLED and name not in names
    }
    cells = [(name if spreadsheet_cell(name) == name else f"./{name}", label) for name, label in rows.items()]
    return "".join(map(csv_line, [("file", "label"), *cells])).encode(errors="replace")


def review_path(folder: Path, table: bytes) -> Path:
    """Never a file that someone has written labels in."""
    paths = (folder / name for name in chain([REVIEW], (f"review-{number}.csv" for number in count(2))))
    return next(path for path in paths if not path.exists() or _is_blank(path) or path.read_bytes() == table)


def write_review(folder: Path, table: bytes) -> None:
    path = review_path(folder, table)
    if table:
        write_file(path, table)
    elif path.exists() and _is_blank(path):  # an earlier run's
        path.unlink()


def _is_blank(path: Path) -> bool:
    return bool(re.fullmatch(rb'file,label\n((?:[^",\n]*|"(?:[^"]|"")*"),\n)*', path.read_bytes()))


def _class(classes: Sequence[str], index: int) -> str:
    """By its number, if a spreadsheet would take its name for a formula."""
    return classes[index] if spreadsheet_cell(classes[index]) == classes[index] else str(index)
