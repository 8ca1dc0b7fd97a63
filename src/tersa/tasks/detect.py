"""Boxes around objects. Only a detector that Tersa trained has them, so this is no choice of --task."""

from typing import Any

import numpy as np
from PIL import Image

from tersa.data.boxes.found import Found
from tersa.data.stream import Stream
from tersa.deploy.runner import Runner
from tersa.models.picture import Picture, upright_size
from tersa.progress import notice
from tersa.report.drawing import draw_found
from tersa.tasks.base import InferenceTask, Row, RowOptions

CORNERS = "xmin", "ymin", "xmax", "ymax"


class Detect(InferenceTask):
    name, reported = "detect", "detection"
    meaning = "The outputs are boxes around objects"
    spec: Any

    def rows(self, output: np.ndarray, options: RowOptions, picture: Picture) -> list[Row]:
        found, labels = self.found(output, options, upright_size(picture)[0]), self.spec.labels
        rows = [
            {"label": labels[label], "score": float(score), **dict(zip(CORNERS, box.round(2).tolist(), strict=True))}
            for label, score, box in zip(found.labels, found.scores, found.boxes, strict=True)
        ]
        if found.masks:
            rows = [row | {"mask": mask} for row, mask in zip(rows, found.masks, strict=True)]
        return rows or [dict.fromkeys(["label", "score", *CORNERS])]

    def draw(self, image: Image.Image, output: np.ndarray, options: RowOptions) -> None:
        draw_found(image, self.found(output, options, image.size), self.spec.labels)

    def found(self, output: np.ndarray, options: RowOptions, size: tuple[int, int]) -> Found:
        lowest = self.spec.min_score if options.min_score is None else options.min_score
        return Found.of(output, self.spec.preprocess, size, lowest)

    def evaluate(self, runner: Runner, listing: Any) -> Row:
        from tersa.data.boxes.examples import read_held_out  # these two are slow to import, and `predict` needs neither
        from tersa.measure.detection import detection_figures

        classes, preprocess = self.spec.labels, runner.spec.preprocess
        split, scenes, notes, skipped, source = read_held_out(listing, classes, preprocess.pixel_range)
        notice(source)
        outputs = runner.outputs(Stream([scene.path for scene in scenes], preprocess, "Evaluating"))
        found = [Found.of(rows, preprocess, scenes[position].size) for position, rows, _ in outputs]
        counts = {"images": len(scenes), "boxes": sum(len(scene.boxes) for scene in scenes), "skipped": len(skipped)}
        facts = {"split": split, **counts, "label_source": source, "notes": notes}
        return detection_figures(scenes, found, classes) | facts
