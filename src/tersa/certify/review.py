"""The images whose labels could decide: as a table to fill in, and as a page that fills it in."""

import hashlib
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tersa.certify.evidence import Disputes
from tersa.certify.images import LabelledImages
from tersa.certify.labels import GivenLabels
from tersa.certify.task import Task
from tersa.data.classes import ClassNames
from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.lookup import escaped
from tersa.deploy.atomic import write_file
from tersa.errors import UnreadableImage
from tersa.lazy import scipy
from tersa.models.picture import read_image
from tersa.report.review import LARGE, Answer, Question, render_review
from tersa.report.rows import csv_line, spreadsheet_file
from tersa.report.tables import spreadsheet_cell, survives_spreadsheet

REVIEW, PAGE = "review.csv", "review.html"
MOST_SHOWN = 500  # images on the page; a later one has the rest
EXAMPLES, SURE = 3, 0.8  # for each answer, and the original's least probability for them
FEW_CLASSES = 30  # with no more, those behind "another class" get examples too


@dataclass(frozen=True)
class Review:
    task: Task
    listed: Dataset  # with the images' files
    images: LabelledImages
    disputes: Disputes
    given: GivenLabels | None

    def file(self, folder: Path) -> Path:
        """Never one that someone has written labels in."""
        paths = (folder / name for name in chain([REVIEW], (f"review-{number}.csv" for number in count(2))))
        return next(path for path in paths if not path.exists() or _is_blank(path) or path.read_bytes() == self.table)

    def write(self, folder: Path, command: str) -> None:
        path = self.file(folder)
        if self.disputes:
            write_file(path, self.table)
            write_file(folder / PAGE, self.page(command).encode())
            return
        (folder / PAGE).unlink(missing_ok=True)  # an earlier run's
        if path.exists() and _is_blank(path):
            path.unlink()

    @cached_property
    def cells(self) -> list[str]:
        """Each class's name, with its position if a spreadsheet would change that name or two share it."""
        labels = self.task.labels or ()
        known = ClassNames(labels)
        return [
            name if survives_spreadsheet(name) and known.index(name) == index else f"#{index} {name}".strip()
            for index, name in enumerate(labels)
        ]

    @cached_property
    def names(self) -> list[str]:
        """Each class's name, with its position only if that is empty or shared."""
        labels = self.task.labels or ()
        counts = Counter(labels)
        return [name if name and counts[name] == 1 else f"#{index} {name}" for index, name in enumerate(labels)]

    def _storage(self, row: int, subject: object) -> str:
        return f"tersa-review {self.images.digests[row]:x} {hashlib.sha256(ascii(subject).encode()).hexdigest()[:16]}"

    @cached_property
    def rows(self) -> list[list[str]]:
        """The header, the rows to fill in, and then those of --labels, so that one file holds all labels."""

        def cells(labels: np.ndarray) -> list[str]:
            names = self.cells if self.task.classes else ["0", "1"]
            return ["" if label == UNLABELLED else names[label] for label in np.atleast_1d(labels)]

        wanted = dict.fromkeys(self.images.names[list(self.disputes)], self.task.unlabelled(1)[0])
        labels = wanted | (self.given.by_name if self.given else {})
        body = ([_file_cell(name), *cells(own)] for name, own in labels.items())
        return [["file", *(["label"] if self.task.classes else self.cells)], *body]

    @cached_property
    def table(self) -> bytes:
        return spreadsheet_file("".join(map(csv_line, self.rows))) if self.disputes else b""

    def page(self, command: str) -> str:
        shown = dict(islice(self.disputes.items(), MOST_SHOWN))
        sources = dict(zip(self.listed.names, self.listed.pictures, strict=True))
        pictures = (self._large(index, sources) for index in shown)
        if self.task.classes:
            questions, answers, others = self._which_class(shown)
        else:
            questions, answers, others = self._yes_or_no(shown)
        return render_review(self.rows, pictures, questions, answers, others, command)

    def _which_class(self, shown: Disputes) -> tuple[list[Question], dict[str, Answer], list[str]]:
        """The order of the answers comes from the image alone, so it does not tell which model gave which."""
        questions, labels = list[Question](), self.task.classes or ()
        for picture, (index, disputed) in enumerate(shown.items()):
            order = np.random.default_rng(self.images.digests[index]).permutation(np.flatnonzero(disputed))
            questions.append(
                Question(picture, 1, "Which class is it?", list(map(str, order)), self._storage(index, sorted(labels)))
            )
        illustrated = np.any(list(shown.values()), 0) | (len(labels) <= FEW_CLASSES)
        answers = {
            str(index): Answer(
                name, self.cells[index], self.names[index], self._examples(index, True) if illustrated[index] else []
            )
            for index, name in enumerate(labels)
        }
        return questions, answers, list(answers)

    def _yes_or_no(self, shown: Disputes) -> tuple[list[Question], dict[str, Answer], list[str]]:
        labels = self.task.labels or ()
        questions = [
            Question(
                picture,
                1 + int(index),
                f"Does “{labels[int(index)]}” apply?",
                [f"{index} 1", f"{index} 0"],
                self._storage(row, self.names[index]),
            )
            for picture, (row, disputed) in enumerate(shown.items())
            for index in np.flatnonzero(disputed)
        ]
        answers = {
            f"{index} {cell}": Answer(
                name, cell, f"{name}: {self.names[index]}", self._examples(int(index), cell == "1")
            )
            for index in np.flatnonzero(np.any(list(shown.values()), 0))
            for name, cell in (("Yes", "1"), ("No", "0"))
        }
        return questions, answers, []

    @cached_property
    def _undisputed(self) -> tuple[LabelledImages, np.ndarray]:
        """The other images, and the original's probabilities for them."""
        others = self.images[~np.isin(self.images.digests, self.images.digests[list(self.disputes)])]
        logits = others.original
        return others, scipy.special.softmax(logits, -1) if self.task.classes else scipy.special.expit(logits)

    def _examples(self, output: int, present: bool) -> list[np.ndarray]:
        """Those that the original is surest of, unless a label contradicts it."""
        images, scores = self._undisputed
        labels, wanted = (images.labels, output) if self.task.classes else (images.labels[:, output], int(present))
        sureness = (scores[:, output] if present else 1 - scores[:, output]) * np.isin(labels, (wanted, UNLABELLED))
        return images[[int(row) for row in np.argsort(-sureness)[:EXAMPLES] if sureness[row] >= SURE]].pictures

    def _large(self, index: int, sources: dict[str, Any]) -> Image.Image | np.ndarray:
        """From the file, which may hold more detail than the model gets, if that is still there."""
        preprocess = self.images.preprocess
        if not preprocess.in_bands:
            with suppress(UnreadableImage):
                return read_image(sources[self.images.names[index]], LARGE, preprocess.pixel_range)
        return self.images.picture(index)


def _file_cell(name: str) -> str:
    """A name stands as it is, unless a spreadsheet or a reader of tables would change it."""
    return name if name.isprintable() and spreadsheet_cell(name) == name.strip() else escaped(name)


def _is_blank(path: Path) -> bool:
    cell = rb'(?:[^",\n]*|"(?:[^"]|"")*")'
    return bool(re.fullmatch(rb"(?:\xef\xbb\xbf)?file(?:,%b)+\n(?:%b,+\n)*" % (cell, cell), path.read_bytes()))
