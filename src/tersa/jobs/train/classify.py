"""The task of classifying images."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.data.dataset import Dataset
from tersa.data.examples import Examples
from tersa.jobs.train.cluster import Cluster, Precision
from tersa.jobs.train.experiment import Outcome
from tersa.jobs.train.inputs import Batch, Inputs
from tersa.jobs.train.regularize import RandAugmented, mixed
from tersa.jobs.train.student import Student
from tersa.jobs.train.teacher import Teacher
from tersa.jobs.train.trainer import Trainer, Training
from tersa.measure.intervals import share_estimate
from tersa.models.build import AnyModel


@dataclass(frozen=True)
class Scores:
    """Per image."""

    answers: np.ndarray
    losses: np.ndarray
    hits: np.ndarray


class ClassifierTrainer(Trainer[Dataset]):
    metric = "top1"

    def __init__(self, student: Student[Any], examples: Examples[Dataset], cluster: Cluster) -> None:
        digits = isinstance(examples.train.pictures[0], np.ndarray)  # MNIST's format; a mirrored 2 is no 2
        super().__init__(student, examples, cluster, "crop" if digits else "flip")
        self.teacher = Teacher(self.recipe.teacher, examples.classes, cluster) if self.recipe.teacher else None

    def sources(self) -> dict[str, Any]:
        return super().sources() | ({"teacher": self.teacher.identity} if self.teacher else {})

    def views_of(self, part: Dataset) -> RandAugmented:
        return RandAugmented(part.pictures, self.spec.preprocess, self.augment, self.recipe.randaugment)

    def task(self, model: AnyModel, fresh: set[str]) -> Training:
        return _Classification(self, model, fresh)

    def held_out_names(self) -> list[str]:
        return self.examples.held_out[1].names

    def outcome(self, model: AnyModel) -> Outcome:
        return Outcome(self.score(model, self.examples.held_out[1], self.held_out_inputs, self.precision).hits)

    def final_report(self, model: AnyModel) -> dict[str, Any]:
        data = self.examples.held_out[1]
        scores = self.score(model, data, self.pixels(data), "fp32")
        confusion = Counter(zip(data.labels, scores.answers.tolist(), strict=True))
        return {
            "task": "classification",
            "top1": asdict(share_estimate(scores.hits)),
            "confusion": [[*pair, count] for pair, count in sorted(confusion.items())],
        }

    def score(self, model: AnyModel, data: Dataset, inputs: Inputs, precision: Precision) -> Scores:
        labels, found = torch.tensor(data.labels), torch.zeros(2, len(data))
        for rows, batch in self.own_batches(len(data), inputs):
            with torch.no_grad(), self.cluster.autocast(precision):
                logits = self.student.logits(model, batch).float().cpu()
            found[:, rows] = torch.stack([logits.argmax(-1), F.cross_entropy(logits, labels[rows], reduction="none")])
        answers, losses = self.cluster.total(found).cpu().numpy()
        return Scores(answers.astype(int), losses, answers == labels.numpy())


class _Classification(Training):
    trainer: ClassifierTrainer

    def __init__(self, trainer: ClassifierTrainer, model: AnyModel, fresh: set[str]) -> None:
        super().__init__(trainer, model, fresh)
        self.labels = torch.tensor(trainer.examples.train.labels)

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[tuple[Batch, Tensor]]:
        """Labels are classes or, once they are mixed or taught, probabilities."""
        trainer = self.trainer
        for rows, batch in zip(indices, trainer.train_inputs.batches(indices, trainer.view(epoch)), strict=True):
            labels = self.labels[rows].to(self.cluster.device)
            if isinstance(batch, Tensor) and (trainer.teacher or trainer.recipe.mixup):
                labels = F.one_hot(labels, len(trainer.examples.classes)).float()
                if (random := np.random.default_rng([epoch, *rows])).random() < trainer.recipe.mixup:
                    batch, labels = mixed(batch, labels, random)
                if trainer.teacher:
                    labels = trainer.teacher.targets(batch, trainer.spec.preprocess, labels)
            yield batch, labels

    def forward(self, batch: tuple[Batch, Tensor]) -> Tensor:
        logits, labels, own_loss = self.student.training_logits(self.vit, *batch, self.cluster)
        return F.cross_entropy(logits, labels, label_smoothing=self.trainer.recipe.label_smoothing) + own_loss

    def validate(self) -> dict[str, float]:
        trainer = self.trainer
        scores = trainer.score(self.vit, trainer.examples.validation, trainer.validation_inputs, trainer.precision)
        return {"validation_loss": float(scores.losses.mean()), "validation_top1": float(scores.hits.mean())}

    def merit(self, validated: dict[str, float]) -> tuple[float, ...]:
        return validated["validation_top1"], -validated["validation_loss"]
