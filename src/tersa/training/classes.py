"""The task of classifying images."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.data.boxes.drawn import ROLES
from tersa.data.boxes.listing import NOT_PHOTOS
from tersa.data.dataset import Dataset
from tersa.data.examples import Examples
from tersa.data.splits import split_named
from tersa.data.training import TrainingData
from tersa.errors import TersaError
from tersa.kinds.base import ADVICE, Kind
from tersa.kinds.network import NetworkKind
from tersa.kinds.vit import ViTKind
from tersa.measure.intervals import share_estimate
from tersa.training.cluster import Cluster, Precision
from tersa.training.experiment import Outcome
from tersa.training.images import ImageTask
from tersa.training.inputs import Batch, Inputs
from tersa.training.network import network_classifier
from tersa.training.recipe import ClassRecipe, Options
from tersa.training.regularize import RandAugmented, Teacher, mixed
from tersa.training.trainable import Trainable
from tersa.training.vit import TrainableViT

TRAINABLES: dict[type[Kind], Callable[..., Trainable[Any]]] = {ViTKind: TrainableViT, NetworkKind: network_classifier}


class Classification(ImageTask[Dataset]):
    metric = "top1"
    recipe: ClassRecipe

    def __init__(self, model: Kind, data: TrainingData, options: Options, cluster: Cluster) -> None:
        if type(model) not in TRAINABLES:
            raise model.cannot_serve("a PyTorch model")
        beside_boxes = options.head is None and data.boxes
        reading = options.max_images, options.pixel_range
        examples = _classes_beside_boxes(data, *reading) if beside_boxes else data.examples(*reading)
        digits = isinstance(examples.train.pictures[0], np.ndarray)  # MNIST's format; a mirrored 2 is no 2
        trainable = TRAINABLES[type(model)](model, options, examples, cluster)
        super().__init__(trainable, examples, cluster, "crop" if digits else "flip")
        self.labels = torch.tensor(examples.train.labels)
        self.teacher = Teacher(self.recipe.teacher, examples.classes, cluster) if self.recipe.teacher else None

    def views_of(self, part: Dataset) -> RandAugmented:
        return RandAugmented(part.pictures, self.spec.preprocess, self.augment, self.recipe.randaugment)

    def wanted_views(self) -> int:
        if self.teacher or self.recipe.mixup:
            return 0
        return self.recipe.views if self.recipe.randaugment else super().wanted_views()

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[tuple[Batch, Tensor]]:
        """Labels are classes or, once they are mixed or taught, probabilities."""
        for rows, batch in zip(indices, self.train_inputs.batches(indices, self.view(epoch)), strict=True):
            labels = self.labels[rows].to(self.cluster.device)
            if isinstance(batch, Tensor) and (self.teacher or self.recipe.mixup):
                labels = F.one_hot(labels, len(self.examples.classes)).float()
                if (random := np.random.default_rng([epoch, *rows])).random() < self.recipe.mixup:
                    batch, labels = mixed(batch, labels, random)
                if self.teacher:
                    labels = self.teacher.targets(batch, self.spec.preprocess, labels)
            yield batch, labels

    def loss(self, model: Any, batch: tuple[Batch, Tensor]) -> Tensor:
        logits, labels, own_loss = self.trainable.training_logits(model, *batch, self.cluster)
        return F.cross_entropy(logits, labels, label_smoothing=self.recipe.label_smoothing) + own_loss

    def validate(self, model: Any) -> dict[str, float]:
        data = self.examples.validation
        answers, losses = self.classify(model, data, self.validation_inputs, self.precision)
        return {"validation_loss": float(losses.mean()), "validation_top1": float((answers == data.labels).mean())}

    def selection_score(self, validated: dict[str, float]) -> tuple[float, ...]:
        return validated["validation_top1"], -validated["validation_loss"]

    def outcome(self, model: Any) -> Outcome:
        data = self.examples.held_out[1]
        return Outcome(self.classify(model, data, self.held_out_inputs, self.precision)[0] == data.labels)

    def scores(self, model: Any) -> dict[str, Any]:
        data = self.examples.held_out[1]
        answers = self.classify(model, data, self.pixels(data), "fp32")[0]
        confusion = Counter(zip(data.labels, answers.tolist(), strict=True))
        return {
            "task": "classification",
            "top1": asdict(share_estimate(answers == data.labels)),
            "confusion": [[*pair, count] for pair, count in sorted(confusion.items())],
        }

    def classify(self, model: Any, data: Dataset, inputs: Inputs, precision: Precision) -> tuple[Any, np.ndarray]:
        """Each image's answer, and its loss."""
        labels, found = torch.tensor(data.labels), torch.zeros(2, len(data))
        for rows, batch in self.own_batches(len(data), inputs):
            with torch.no_grad(), self.cluster.autocast(precision):
                logits = self.trainable.logits(model, batch).float().cpu()
            found[:, rows] = torch.stack([logits.argmax(-1), F.cross_entropy(logits, labels[rows], reduction="none")])
        answers, losses = self.cluster.total(found).cpu().numpy()
        return answers.astype(np.int64), losses

    def held_out_names(self) -> list[str]:
        return self.examples.held_out[1].names

    @cached_property
    def sources(self) -> dict[str, Any]:
        return super().sources | ({"teacher": self.teacher.identity} if self.teacher else {})


def _classes_beside_boxes(data: TrainingData, *reading: Any) -> Examples[Dataset]:
    """For a model that cannot detect. The folders of a detection data set are no classes."""
    refusal = TersaError(f"{data.path} is labelled with boxes, not classes. {ADVICE['a CNN']}")
    try:
        examples = data.examples(*reading)
    except TersaError as error:
        raise refusal from error
    if all(split_named(name) or name.casefold() in ROLES or name in NOT_PHOTOS for name in examples.classes):
        raise refusal
    return examples
