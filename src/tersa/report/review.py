"""The review page. It is told nothing of which model gave which answer."""

import base64
import hashlib
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tersa.report.frame import photo_url, render_page

LARGE, SMALL = 720, 200  # pixels, at most, of the image in question and of an example
SAVED_AS = "reviewed.csv"


class Question(NamedTuple):
    picture: int  # which is also its row, after the header
    column: int
    text: str
    answers: list[str]  # their keys
    storage: str  # under which a browser keeps the answer. Any run that asks the same of the same image shares it.


class Answer(NamedTuple):
    name: str
    cell: str
    stored: str  # in a browser; it does not depend on the order of the classes
    examples: list[np.ndarray]


def render_review(
    rows: list[list[str]],
    pictures: Iterable[Image.Image | np.ndarray],
    questions: list[Question],
    answers: dict[str, Answer],
    others: list[str],
    command: str,
) -> str:
    """The page fills in the table `rows`. `others` are the answers behind "another class"."""
    data = {
        "rows": rows,
        "pictures": [photo_url(picture, LARGE) for picture in pictures],
        "questions": [question._asdict() for question in questions],
        "answers": {
            key: answer._asdict() | {"examples": [photo_url(picture, SMALL) for picture in answer.examples]}
            for key, answer in answers.items()
        },
        "others": others,
        "file": SAVED_AS,
        "command": command,
    }
    script = files("tersa.report").joinpath("templates/review.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return render_page("review.html", data=data, script=script, script_hash=script_hash, place=Path.cwd())
