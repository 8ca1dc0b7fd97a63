"""The task of finding objects."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tersa.data.boxes.examples import Scenes, has_masks
from tersa.data.boxes.found import Found
from tersa.data.boxes.views import SceneViews
from tersa.data.training import TrainingData
from tersa.kinds import Kind
from tersa.measure.detection import AveragePrecision, detection_figures
from tersa.models.networks.base import spec_of
from tersa.models.networks.detectors import Detector, Target
from tersa.training.cluster import Cluster, Precision
from tersa.training.experiment import Outcome
from tersa.training.images import ImageTask
from tersa.training.inputs import Batch, Inputs
from tersa.training.network import TrainableNetwork, detector_spec
from tersa.training.recipe import CnnRecipe, Options

CLASSES_APART = 8  # a study scores each class, if there are no more


class Detection(ImageTask[Scenes]):
    metric = "map50"
    trainable: TrainableNetwork

    def __init__(self, model: Kind, data: TrainingData, options: Options, cluster: Cluster) -> None:
        base = model.backbone(options.pretrained)
        old = spec_of(base)
        recipe = CnnRecipe.of(options, "a detector").with_defaults(head=old.head if old.detects else "fcos")
        wants_masks = recipe.head == "mask-rcnn"
        examples = data.scenes(recipe.max_images, wants_masks, recipe.pixel_range)
        masks, sizes = wants_masks and has_masks(examples.train), [scene.size for scene in examples.train]
        spec = detector_spec(old, recipe, examples.classes, sizes, masks)
        super().__init__(TrainableNetwork(base, recipe, spec, len(sizes), cluster), examples, cluster, "flip")
        if wants_masks and not masks:
            self.notes.append("The labels have no masks, so Mask R-CNN learns only boxes.")

    def views_of(self, part: Scenes) -> SceneViews:
        return SceneViews(part, self.spec.preprocess, self.augment)

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[tuple[Batch, list[Target]]]:
        views, view, device = self.views_of(self.examples.train), self.view(epoch), self.cluster.device
        for rows, batch in zip(indices, self.train_inputs.batches(indices, view), strict=True):
            targets = (views.target(row, view, self.trainable.spec.masks) for row in rows)
            yield batch, [{name: torch.from_numpy(x).to(device) for name, x in target.items()} for target in targets]

    def loss(self, model: Detector, batch: tuple[Batch, list[Target]]) -> Tensor:
        return model.loss(self.trainable.maps(model, batch[0]), batch[1])

    def validate(self, model: Detector) -> dict[str, float]:
        figures = self.average_precision(model, self.examples.validation, self.validation_inputs).figures()
        return {f"validation_{name}": figures[name] or 0.0 for name in ("map50", "map50_95")}

    def selection_score(self, validated: dict[str, float]) -> tuple[float, ...]:
        return (validated["validation_map50"] + validated["validation_map50_95"],)

    def outcome(self, model: Detector) -> Outcome:
        precision = self.average_precision(model, self.examples.held_out[1], self.held_out_inputs)
        classes = self.examples.classes if len(self.examples.classes) <= CLASSES_APART else ()
        return Outcome(precision.pseudo_values(), precision.figures(), precision.pseudo_values_by_part(classes))

    def scores(self, model: Detector) -> dict[str, Any]:
        """Scores the held-out scenes, and gives the model the score from which to show a detection."""
        examples, scenes = self.examples, self.examples.held_out[1]
        if threshold := self.average_precision(model, examples.validation, self.validation_inputs).best_threshold():
            model.spec = model.spec.model_copy(update={"min_score": int(100 * threshold) / 100})
        figures = detection_figures(scenes, self.find(model, scenes, self.pixels(scenes), "fp32"), examples.classes)
        boxes = {
            name: sum(len(scene.boxes) for scene in getattr(examples, name)) for name in ("train", "validation", "test")
        }
        return {"task": "detection", **figures, "min_score": model.spec.min_score, "boxes": boxes}

    def average_precision(self, model: Detector, scenes: Scenes, inputs: Inputs) -> AveragePrecision:
        return AveragePrecision(scenes, self.find(model, scenes, inputs, self.precision), len(self.examples.classes))

    def find(self, model: Detector, scenes: Scenes, inputs: Inputs, precision: Precision) -> list[Found]:
        found = []
        for rows, batch in self.own_batches(len(scenes), inputs):
            with torch.no_grad(), self.cluster.autocast(precision):
                tables = model.finish(self.trainable.maps(model, batch)).cpu().numpy()
            found += [
                Found.of(table, model.preprocess, scenes[row].size) for row, table in zip(rows, tables, strict=True)
            ]
        return self.cluster.joined(found)

    def held_out_names(self) -> list[str]:
        return [scene.path.name for scene in self.examples.held_out[1]]
