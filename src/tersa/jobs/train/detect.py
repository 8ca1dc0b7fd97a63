"""The task of finding objects."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tersa.data.boxes.examples import Scenes
from tersa.data.boxes.found import Found
from tersa.data.boxes.views import SceneViews
from tersa.data.examples import Examples
from tersa.jobs.train.cluster import Cluster, Precision
from tersa.jobs.train.experiment import Outcome
from tersa.jobs.train.inputs import Batch, Inputs
from tersa.jobs.train.network_student import NetworkStudent
from tersa.jobs.train.trainer import Trainer, Training
from tersa.measure.detection import AveragePrecision, detection_figures
from tersa.models.networks.detectors import Detector, Target


class DetectorTrainer(Trainer[Scenes]):
    metric, inapplicable = "map50", ("teacher", "mixup", "randaugment", "label_smoothing")
    student: NetworkStudent

    def __init__(self, student: NetworkStudent, examples: Examples[Scenes], cluster: Cluster) -> None:
        student.recipe.refuse(self.inapplicable, "it is for classifiers")
        super().__init__(student, examples, cluster, "flip")

    def views_of(self, part: Scenes) -> SceneViews:
        return SceneViews(part, self.spec.preprocess, self.augment)

    def task(self, model: Detector, fresh: set[str]) -> Training:
        return _Detection(self, model, fresh)

    def held_out_names(self) -> list[str]:
        return [scene.path.name for scene in self.examples.held_out[1]]

    def outcome(self, model: Detector) -> Outcome:
        precision = self.score(model, self.examples.held_out[1], self.held_out_inputs)
        return Outcome(precision.pseudo_values(), precision.figures())

    def final_report(self, model: Detector) -> dict[str, Any]:
        """Also gives the model the score from which to show a detection."""
        examples, scenes = self.examples, self.examples.held_out[1]
        if threshold := self.score(model, examples.validation, self.validation_inputs).best_threshold():
            model.spec = model.spec.model_copy(update={"min_score": int(100 * threshold) / 100})
        figures = detection_figures(scenes, self.find(model, scenes, self.pixels(scenes), "fp32"), examples.classes)
        boxes = {
            name: sum(len(scene.boxes) for scene in getattr(examples, name)) for name in ("train", "validation", "test")
        }
        return {"task": "detection", **figures, "min_score": model.spec.min_score, "boxes": boxes}

    def score(self, model: Detector, scenes: Scenes, inputs: Inputs) -> AveragePrecision:
        return AveragePrecision(scenes, self.find(model, scenes, inputs, self.precision), len(self.examples.classes))

    def find(self, model: Detector, scenes: Scenes, inputs: Inputs, precision: Precision) -> list[Found]:
        found = []
        for rows, batch in self.own_batches(len(scenes), inputs):
            with torch.no_grad(), self.cluster.autocast(precision):
                tables = model.finish(self.student.maps(model, batch)).cpu().numpy()
            found += [
                Found.of(table, model.preprocess, scenes[row].size) for row, table in zip(rows, tables, strict=True)
            ]
        return self.cluster.joined(found)


class _Detection(Training):
    trainer: DetectorTrainer
    vit: Detector

    def __init__(self, trainer: DetectorTrainer, model: Detector, fresh: set[str]) -> None:
        super().__init__(trainer, model, fresh)
        self.views = trainer.views_of(trainer.examples.train)

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[tuple[Batch, list[Target]]]:
        view, device = self.trainer.view(epoch), self.cluster.device
        for rows, batch in zip(indices, self.trainer.train_inputs.batches(indices, view), strict=True):
            targets = (self.views.target(row, view, self.vit.spec.masks) for row in rows)
            yield batch, [{name: torch.from_numpy(x).to(device) for name, x in target.items()} for target in targets]

    def forward(self, batch: tuple[Batch, list[Target]]) -> Tensor:
        return self.vit.loss(self.trainer.student.maps(self.vit, batch[0]), batch[1])

    def validate(self) -> dict[str, float]:
        trainer = self.trainer
        figures = trainer.score(self.vit, trainer.examples.validation, trainer.validation_inputs).figures()
        return {f"validation_{name}": figures[name] or 0.0 for name in ("map50", "map50_95")}

    def merit(self, validated: dict[str, float]) -> tuple[float, ...]:
        return (validated["validation_map50"] + validated["validation_map50_95"],)
