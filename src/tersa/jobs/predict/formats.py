"""The kinds of file that `predict` writes. Each grows by one picture's answer at a time."""

import io
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tersa.errors import TersaError
from tersa.jobs.predict.answers import Answer
from tersa.report.rows import csv_lines, json_line
from tersa.tasks.base import Row


class Format:
    holds_rows = True

    def encode(self, answer: Answer, first: bool) -> bytes:
        raise NotImplementedError

    def finish(self, file: BinaryIO, count: int, shape: tuple[int, ...]) -> None:
        """Completes a file of so many answers, each with an output of this shape."""

    def beside(self, rows: list[Row]) -> list[Row]:
        """The rows as the caller gets them."""
        return rows


class Csv(Format):
    def encode(self, answer: Answer, first: bool) -> bytes:
        return csv_lines(answer.rows, with_header=first).encode(errors="surrogateescape")


class JsonLines(Format):
    def encode(self, answer: Answer, first: bool) -> bytes:
        return "".join(json_line(row) + "\n" for row in answer.rows).encode()


class Npy(Format):
    """The raw outputs. NumPy pads its header so that the first axis can grow."""

    holds_rows = False

    def encode(self, answer: Answer, first: bool) -> bytes:
        return (_header(0, answer.output.shape) if first else b"") + answer.output.astype("<f4").tobytes()

    def finish(self, file: BinaryIO, count: int, shape: tuple[int, ...]) -> None:
        file.seek(0)
        file.write(_header(count, shape))

    def beside(self, rows: list[Row]) -> list[Row]:
        return [{key: value for key, value in row.items() if key not in ("embedding", "features")} for row in rows]


FORMATS: dict[str, Format] = {".csv": Csv(), ".jsonl": JsonLines(), ".npy": Npy()}


def find_format(file: Path, detects: bool = False) -> Format:
    """Chooses the format by the file's ending."""
    if (found := FORMATS.get(file.suffix.lower())) is None:
        raise TersaError(
            f"The output's name must end in one of {', '.join(FORMATS)}, and {file.name} does not. "
            "For a segmenter's masks, use --masks."
        )
    if detects and not found.holds_rows:
        raise TersaError("A detector's answers are rows, so save them as .csv or .jsonl.")
    return found


def _header(count: int, shape: tuple[int, ...]) -> bytes:
    header = {"descr": "<f4", "fortran_order": False, "shape": (count, *shape)}
    content = io.BytesIO()
    np.lib.format.write_array_header_1_0(content, header)
    return content.getvalue()
