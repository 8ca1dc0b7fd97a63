"""From a model's output for one picture to its rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tersa.errors import TersaError
from tersa.models.picture import Picture, picture_name
from tersa.tasks.base import InferenceTask, Row, RowOptions


class Answer(NamedTuple):
    position: int
    output: np.ndarray
    drafted: bool
    rows: list[Row]


def row_options(top: int, min_score: float | None, detects: bool) -> RowOptions:
    """Checks --top and --min-score against the kind of model."""
    if top < 1:
        raise TersaError(f"top must be at least 1, not {top}.")
    if min_score is not None and not 0 <= min_score <= 1:
        raise TersaError(f"min_score must be from 0 to 1, not {min_score}.")
    if top > 1 if detects else min_score is not None:
        raise TersaError("top is for classifiers, and min_score for detectors.")
    return RowOptions(top, min_score)


@dataclass(frozen=True)
class Answering:
    task: InferenceTask
    options: RowOptions
    show_path: bool

    def __call__(self, picture: Picture, position: int, output: np.ndarray, drafted: bool) -> Answer:
        name = {"file": picture_name(picture, f"image {position}")}
        alone = getattr(self.task.spec, "draft_alone", False)
        marks: Row = {"unfamiliar": not drafted} if alone else {}
        marks |= {"path": "draft" if drafted or alone else "fallback"} if self.show_path else {}
        rows = [name | row | marks for row in self.task.rows(output, self.options, picture)]
        return Answer(position, output, drafted, rows)
