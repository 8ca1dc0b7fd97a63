"""Distillation into LoRA adapters, which then merge into the draft's weights and cost no time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from tersa.data.augment import Augment, augmented, turned
from tersa.jobs.speedup.draft.ridge import standardization
from tersa.jobs.speedup.draft.shapes import rebuilt
from tersa.jobs.speedup.sample import Part
from tersa.jobs.train.checkpoint import Checkpoint
from tersa.jobs.train.cluster import DTYPES, Cluster
from tersa.jobs.train.loop import Loop, Plan, Task
from tersa.models.cascade import Draft, as_choices
from tersa.models.spec import Run
from tersa.models.vit import is_in_block
from tersa.progress import showing_progress

RANK = 16
BATCH = 16
EPOCH_VIEWS = 256  # the teacher labels this many in one go, so that its threads and PyTorch's do not compete
MOST_VIEWS = 24  # of each image; more would only learn them by heart
TEMPERATURE = 2.0
LOGIT_WEIGHT = 0.5  # of the logits' squared error, which keeps them on the original's scale
# Under the model's own head, the trunk is nearly right already.
ADAPTER_RATES = {"new": 2e-3, "own": 3e-4}
NORM_RATE, POSITION_RATE, HEAD_RATE = 5e-4, 1e-3, 2e-5
# A few trial steps must not raise the loss by more than this. At the usual rates they raise DINOv2's sixfold.
TRIAL_STEPS, MOST_RISE, RATE_SCALES = 3, 2.0, (1, 1 / 3, 1 / 9)
TURNED_IMAGES, SAME_WHEN_TURNED = 48, 0.85


class LoRA(nn.Module):
    """A frozen linear layer, plus a low-rank change and a shift. Both are in units of the layer's own gain."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.gain = float(layer.weight.detach().square().sum(1).mean().sqrt())
        self.frozen = layer.weight.detach().to(dtype), layer.bias.detach().to(dtype)  # autocast would cast each step
        self.down = nn.Parameter(torch.randn(RANK, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, RANK))
        self.shift = nn.Parameter(torch.zeros(layer.out_features))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, *self.frozen) + F.linear(F.linear(x, self.down), self.gain * self.up, self.gain * self.shift)

    def changes(self) -> dict[str, Tensor]:
        return {"weight": self.gain * self.up @ self.down, "bias": self.gain * self.shift}


class HeadChange(nn.Module):
    """A change to the head's logits, on standardised features so that one learning rate suits them all."""

    def __init__(self, features: Tensor, classes: int) -> None:
        super().__init__()
        self.centre, self.scale = standardization(features)
        self.weight, self.shift = (
            nn.Parameter(torch.zeros(classes, len(self.scale))),
            nn.Parameter(torch.zeros(classes)),
        )

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return F.linear((features.float() - self.centre) * self.scale, self.weight, self.shift)

    def changes(self) -> dict[str, Tensor]:
        return {"weight": self.weight * self.scale, "bias": self.shift - self.weight * self.scale @ self.centre}


@dataclass(frozen=True)
class Distillation:
    teacher: Run
    images: Part
    logits: np.ndarray  # the original's, on those images
    cluster: Cluster
    seed: int

    def run(
        self, draft: Draft, features: np.ndarray, seconds: float, checkpoint: Checkpoint | None
    ) -> tuple[Draft, int]:
        """The trained draft, and how many views it saw."""
        with self.cluster.own_generators():
            for scale in (scales := RATE_SCALES if draft.spec.new_head else RATE_SCALES[:1]):
                if scale == scales[-1] or self.task(draft, features, scale).is_stable():
                    break
            task = self.task(draft, features, scale)
            epochs = math.ceil(MOST_VIEWS * len(self.images) / task.size)
            plan = Plan(epochs, BATCH, task.precision, self.seed, select=False, seconds=seconds)
            progress = Loop(task, task.model, plan, self.cluster, checkpoint).run()
        return rebuilt(draft, task.merged(draft.state_dict())), progress.step * BATCH

    def task(self, draft: Draft, features: np.ndarray, rate_scale: float) -> "_Imitation":
        torch.manual_seed(self.seed)
        return _Imitation(self, draft, torch.from_numpy(features), rate_scale)

    @cached_property
    def trial_batches(self) -> list[tuple[Tensor, Tensor]]:
        """Crops, which no head was fitted to. Two more than the trial's steps, to measure the loss on."""
        random, images = np.random.default_rng(self.seed), self.images
        pictures = (images.pictures[index] for index in random.integers(len(images), size=BATCH * (TRIAL_STEPS + 2)))
        return list(
            self.labelled([augmented(Image.fromarray(one), images.preprocess, "flip", random) for one in pictures])
        )

    def labelled(self, views: list[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        """In batches, each with the teacher's answers to those very views."""
        part = Part.of(views, self.images.preprocess)
        with showing_progress(False):
            targets = torch.from_numpy(part.outputs(self.teacher, 8, "")).split(BATCH)
        return ((torch.from_numpy(part.batch(BATCH, BATCH * step)), logits) for step, logits in enumerate(targets))

    def augmentation(self, multilabel: bool = False) -> Augment:
        """Turned views are of use only where the images have no up and down, as the teacher's answers show."""
        pixels = self.images.batch(min(TURNED_IMAGES, len(self.images)))
        both = self.teacher(pixels[..., ::-1, ::-1].copy()), self.logits[: len(pixels)]
        turned, upright = (as_choices(torch.from_numpy(logits), multilabel).argmax(-1).numpy() for logits in both)
        return (
            "rotate"
            if (turned == upright).all(1).mean() >= SAME_WHEN_TURNED and pixels.shape[2] == pixels.shape[3]
            else "flip"
        )


class _Imitation(Task):
    size = EPOCH_VIEWS

    def __init__(self, job: Distillation, draft: Draft, features: Tensor, rate_scale: float = 1) -> None:
        self.job, self.precision, self.rate_scale = job, job.cluster.best_precision(), rate_scale
        small = {name: weight.clone() for name, weight in draft.state_dict().items() if _trained_whole(name)}
        self.student = rebuilt(draft, small).requires_grad_(False)
        self.whole = {name: self.student.get_parameter(name).requires_grad_() for name in small}
        self.adapters = {
            f"trunk.{name}": LoRA(layer, DTYPES[self.precision])
            for name, layer in draft.trunk.named_modules()
            if isinstance(layer, nn.Linear) and (name == "embed" or is_in_block(name))
        }
        for name, adapter in self.adapters.items():
            self.student.set_submodule(name, adapter)
        self.head = HeadChange(features, draft.spec.classes) if draft.spec.new_head else None
        self.model = nn.ModuleList(filter(None, [self.student, self.head]))

    @cached_property
    def augmentation(self) -> Augment:
        return self.job.augmentation(self.student.spec.multilabel)

    def is_stable(self) -> bool:
        """Whether the first steps, at the full rates, do no great harm. It spoils this task's weights."""
        optimizer, batches = torch.optim.AdamW(self.parameter_groups(self.model)), self.job.trial_batches

        def loss(batch: tuple[Tensor, Tensor]) -> Tensor:
            with self.job.cluster.autocast(self.precision):
                return self.loss(self.model, batch)

        with torch.no_grad():
            before = sum(map(loss, batches[TRIAL_STEPS:]))
        for batch in batches[:TRIAL_STEPS]:
            optimizer.zero_grad()
            with torch.enable_grad():
                loss(batch).backward()
            optimizer.step()
        with torch.no_grad():
            return bool(sum(map(loss, batches[TRIAL_STEPS:])) <= MOST_RISE * before)

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Every view is new."""
        return self.job.labelled([self.view(epoch * self.size + index) for batch in indices for index in batch])

    def view(self, number: int) -> np.ndarray:
        """The images' orientations come first: crops teach less, as they change the scale of things."""
        images, random = self.job.images, np.random.default_rng([self.job.seed, number])
        lap, index = divmod(number, len(images))
        if lap < (orientations := 8 if self.augmentation == "rotate" else 2):
            turns, mirrored = divmod((index + lap) % orientations, 2)
            return turned(images.pictures[index], bool(mirrored), turns)
        return augmented(Image.fromarray(images.pictures[index]), images.preprocess, self.augmentation, random)

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        pixels, targets = batch
        logits, features = self.student(pixels)
        logits = logits.float() if self.head is None else logits + self.head(features)
        return distillation_loss(logits, targets, self.student.spec.multilabel)

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        adapters = [weight for adapter in self.adapters.values() for weight in adapter.parameters()]
        groups = [
            (adapters, ADAPTER_RATES["own" if self.head is None else "new"]),
            ([weight for name, weight in self.whole.items() if "norm" in name], NORM_RATE),
            ([self.student.trunk.positions], POSITION_RATE),
            ([] if self.head is None else list(self.head.parameters()), HEAD_RATE),
        ]
        return [
            {"params": weights, "lr": self.rate_scale * rate, "weight_decay": 0.0}
            for weights, rate in groups
            if weights
        ]

    @torch.no_grad()
    def merged(self, old: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights that training changed."""
        layers: dict[str, LoRA | HeadChange] = {**self.adapters, **({"head": self.head} if self.head else {})}
        changes = {f"{name}.{key}": change for name, one in layers.items() for key, change in one.changes().items()}
        return {name: old[name] + change for name, change in changes.items()} | {
            name: weight.detach() for name, weight in self.whole.items()
        }


def distillation_loss(logits: Tensor, targets: Tensor, multilabel: bool = False) -> Tensor:
    ours, theirs = (as_choices(values / TEMPERATURE, multilabel).log_softmax(-1) for values in (logits, targets))
    divergence = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    return TEMPERATURE**2 * divergence + LOGIT_WEIGHT * F.mse_loss(logits, targets)


def _trained_whole(name: str) -> bool:
    return name == "trunk.positions" or (name.startswith("trunk.blocks.") and ".norm" in name)
