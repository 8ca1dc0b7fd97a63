"""The rows of `predict` as lines of text."""

import csv
import io
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from tersa.errors import TersaError
from tersa.report.tables import spreadsheet_cell


def csv_line(cells: Iterable[object]) -> str:
    """The writer quotes a carriage return only if its own lines end in one."""
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().removesuffix("\r\n") + "\n"


def spreadsheet_file(text: str) -> bytes:
    """Excel reads UTF-8 only after a byte-order mark, which other programs are spared where they can be."""
    return text.encode("ascii" if text.isascii() else "utf-8-sig", errors="replace")


def csv_lines(rows: Iterable[dict[str, Any]], with_header: bool) -> str:
    """Writes rows as CSV, with a column for each number of a vector."""
    lines = list[str]()
    for row in map(dict, rows):
        if "features" in row:
            raise TersaError("This model gives a vector per patch, too many for CSV. Save them with -o FILE.npy.")
        for key in "embedding", "values":
            row |= {f"{key[0]}{index}": value for index, value in enumerate(row.pop(key, []))}
        row |= {"labels": "|".join(row["labels"])} if "labels" in row else {}
        row |= {f"share_{name}": share for name, share in row.pop("shares", {}).items()}
        row.pop("mask", None)
        if with_header and not lines:
            lines.append(csv_line(row))
        lines.append(csv_line(map(spreadsheet_cell, row.values())))
    return "".join(lines)


def json_line(row: dict[str, Any]) -> str:
    """Writes a row as JSON. A mask with a number for each pixel is left out, as it goes to a PNG file."""
    row = {key: value for key, value in row.items() if not (key == "mask" and isinstance(value, np.ndarray))}
    return json.dumps(row, default=lambda array: array.tolist())
