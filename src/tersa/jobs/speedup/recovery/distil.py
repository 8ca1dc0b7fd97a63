"""Distillation from the original into low-rank adapters, which then fold into the weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.data.augment import PictureViews
from tersa.data.stream import Picture
from tersa.deploy.devices import as_run
from tersa.jobs.speedup.budget import STEADY_TEMPERATURE
from tersa.jobs.speedup.sample import Part
from tersa.jobs.train.cluster import DTYPES, Cluster
from tersa.jobs.train.inputs import Pixels
from tersa.jobs.train.loop import Loop, Plan, Task
from tersa.models.spec import Reduction
from tersa.models.vit import ViT, is_in_block

RANK = 16
LEARNING_RATE = 1e-4
BATCH = 8
EPOCH_VIEWS = 640  # between two looks at the held-out images
MOST_VIEWS = 20  # of each image; more would only learn them by heart


class Adapted(nn.Module):
    """A frozen linear layer, plus a low-rank change and a shift. Both are in units of the layer's own gain."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.gain = float(layer.weight.detach().square().sum(1).mean().sqrt())
        self.layer = layer.to(dtype)  # cast once, where autocast would cast it in every step
        self.down = nn.Parameter(torch.randn(RANK, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, RANK))
        self.shift = nn.Parameter(torch.zeros(layer.out_features))

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) + F.linear(F.linear(x, self.down), self.gain * self.up, self.gain * self.shift)

    @torch.no_grad()
    def changes(self) -> dict[str, Tensor]:
        return {"weight": self.gain * self.up @ self.down, "bias": self.gain * self.shift}


@dataclass(frozen=True)
class Lesson:
    teacher: ViT
    student: ViT
    reductions: Sequence[Reduction]  # the student takes each in turn, so that the search can then choose among them
    pictures: Sequence[Picture]
    judges: Part  # held out
    answers: np.ndarray  # the teacher's, on those


def distil(lesson: Lesson, cluster: Cluster, seconds: float, seed: int) -> tuple[ViT, int]:
    """The student at its best on the held-out images, and how many views it saw."""
    with cluster.own_generators():
        torch.manual_seed(seed)
        task = _Distillation(lesson, cluster)
        epochs = math.ceil(MOST_VIEWS * len(lesson.pictures) / task.size)
        progress = Loop(task, Plan(epochs, BATCH, task.precision, seed, seconds=seconds), cluster).run()
    weights = lesson.student.state_dict()
    for name, adapter in task.adapters.items():
        weights |= {
            f"{name}.{key}": weights[f"{name}.{key}"] + change.cpu() for key, change in adapter.changes().items()
        }
    return ViT.from_weights(lesson.student.spec, weights), progress.step * BATCH


def distortion(original: Tensor, new: Tensor, classifier: bool) -> Tensor:
    """The budget's distortion, with a gradient."""
    original, new = original.float(), new.float()
    if not classifier:
        return 1 - F.cosine_similarity(original, new).mean()
    before, after = ((logits / STEADY_TEMPERATURE).log_softmax(-1) for logits in (original, new))
    return F.kl_div(after, before, reduction="batchmean", log_target=True)


class _Distillation(Task):
    def __init__(self, lesson: Lesson, cluster: Cluster) -> None:
        super().__init__()
        self.lesson, self.cluster, self.precision = lesson, cluster, cluster.best_precision()
        teacher, student, dtype = lesson.teacher, lesson.student, DTYPES[self.precision]
        self.size, self.classifier = min(EPOCH_VIEWS, 8 * len(lesson.pictures)), student.labels is not None
        self.turn = 0
        self.teacher = teacher.reduced(teacher.spec.reduction).requires_grad_(False)
        for layer in _linear_layers(self.teacher).values():
            layer.to(dtype)
        self.students = nn.ModuleList(student.reduced(cut).requires_grad_(False) for cut in lesson.reductions)
        self.adapters = {name: Adapted(layer, dtype) for name, layer in _linear_layers(self.students[0]).items()}
        for model in self.students:
            for name, adapter in self.adapters.items():
                model.set_submodule(name, adapter)
        self.to(cluster.device).eval()
        self.unit = max(self.validate()["validation_loss"], 1e-6)  # a loss near 1 suits Adam's epsilon and the clipping

    def train(self, mode: bool = True) -> "_Distillation":
        """Always as at inference: BatchNorm and the reducers must not change their ways."""
        return super().train(False)

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[Tensor]:
        every = self.lesson.pictures
        pictures = [every[(epoch * self.size + index) % len(every)] for index in range(self.size)]
        return Pixels(PictureViews(pictures, self.teacher.preprocess, "flip"), self.cluster).batches(indices, epoch + 1)

    def forward(self, pixels: Tensor) -> Tensor:
        self.turn += 1
        student = self.students[self.turn % len(self.students)]
        return distortion(self.teacher(pixels), student(pixels), self.classifier) / self.unit

    def parameter_groups(self) -> list[dict[str, Any]]:
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        return [{"params": weights, "lr": LEARNING_RATE, "weight_decay": 0.0}]

    def validate(self) -> dict[str, float]:
        student = self.students[len(self.students) // 2]
        run = as_run(lambda pixels: student(pixels).float(), self.cluster.device)
        with self.cluster.autocast(self.precision):
            new = torch.from_numpy(self.lesson.judges.outputs(run, BATCH, "Scoring"))
        return {"validation_loss": float(distortion(torch.from_numpy(self.lesson.answers), new, self.classifier))}


def _linear_layers(vit: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in vit.named_modules() if isinstance(layer, nn.Linear) and is_in_block(name)}
