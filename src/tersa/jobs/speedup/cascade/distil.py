"""Trains a small model to give the original's logits."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.certify.images import ImageSet
from tersa.data.augment import turned
from tersa.jobs.speedup.cascade.views import Orientation
from tersa.models.draft import Draft, as_choices
from tersa.models.vit import ViT
from tersa.progress import track
from tersa.resources import reusing_memory
from tersa.training.checkpoint import Checkpoint
from tersa.training.cluster import Cluster
from tersa.training.loop import Loop, Plan, Task, decays

BATCH = 32
MIXED_SHARE = 0.75  # of the views
MOST_VIEWS = 64  # of each image; more would only learn them by heart
BATCH_NORM_RATE, RATE = 2e-3, 1e-4  # with BatchNorm, and without
TEMPERATURE = 2.0
LOGIT_WEIGHT = 0.25  # of the logits' squared error, which keeps them on the original's scale
SMALLEST_CROP = 0.8  # of each side


@dataclass
class Imitation(Task):
    """A crop keeps the logits of its picture, so the original runs once for each image and each mixed view."""

    images: ImageSet
    mixed: ImageSet
    orientations: list[Orientation]
    frozen: list[nn.Module]
    seed: int
    device: torch.device | str = "cpu"

    def __post_init__(self) -> None:
        self.size = MOST_VIEWS * len(self.images)

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in indices:
            random = np.random.default_rng([self.seed, *batch])
            mixed = round(MIXED_SHARE * len(batch)) if self.mixed else 0
            plain = self.images[np.array(batch[mixed:]) % len(self.images)]
            blends = self.mixed[random.integers(len(self.mixed) or 1, size=mixed)]
            # A turn changes the original's logits, and a mixed view is there to teach just those.
            upright = [orientation for orientation in self.orientations if orientation[1] == 0]
            pictures = [*_oriented(plain, self.orientations, random), *_oriented(blends, upright, random)]
            views, targets = self.cropped(pictures, random), np.concatenate([plain.original, blends.original])
            pixels = self.images.preprocess.normalize(views)
            yield torch.from_numpy(pixels).to(self.device), torch.from_numpy(targets).to(self.device)

    def cropped(self, pictures: list[np.ndarray], random: np.random.Generator) -> np.ndarray:
        """Draws a crop of each picture. They share one size, from which the draft resizes them."""
        whole = np.array(self.images.preprocess.crop)
        size = np.ceil(whole * random.uniform(SMALLEST_CROP, 1)).astype(np.int64)
        views = []
        for picture in pictures:
            top, left = random.integers(whole - size + 1)
            views.append(picture[top : top + size[0], left : left + size[1]])
        return np.stack(views)

    def loss(self, model: Draft, batch: tuple[Tensor, Tensor]) -> Tensor:
        pixels, targets = batch
        for layer in self.frozen:
            layer.eval()
        return distillation_loss(model.trunk(model.resized(pixels)).float(), targets, model.spec.multilabel)

    def parameter_groups(self, model: Draft) -> list[dict[str, Any]]:
        rate = BATCH_NORM_RATE if not isinstance(model.trunk, ViT) and model.trunk.batch_norms() else RATE
        weights = [*model.trunk.named_parameters()]
        return [
            {"params": [x for name, x in weights if decays(name, x) == decay], "lr": rate, "weight_decay": 0.02 * decay}
            for decay in (True, False)
        ]


def _oriented(images: ImageSet, orientations: list[Orientation], random: np.random.Generator) -> list[np.ndarray]:
    return [turned(picture, *orientations[random.integers(len(orientations))]) for picture in images.pictures]


class _TimedLoop(Loop):
    def title(self, epoch: int) -> str:
        return "Training the draft"

    def countdown(self, steps: int, epoch: int) -> Iterator[int]:
        """The bar follows the schedule, which the clock may cut short."""
        for percent in track(range(1, 101), self.title(epoch)):
            while steps and 100 * self.position() < percent * self.steps:
                yield (steps := steps - 1)


def distil(
    draft: Draft, task: Imitation, minutes: float, cluster: Cluster, checkpoint: Checkpoint
) -> tuple[int, float]:
    """Trains it in place. Returns how many views it saw, and in how many minutes."""
    started = time.monotonic()
    draft.to(cluster.device).trunk.requires_grad_()
    for layer in task.frozen:
        layer.requires_grad_(False)
    plan = Plan(1, BATCH, "fp32", task.seed, select=False, seconds=60 * minutes)
    with cluster.own_generators(), torch.enable_grad(), reusing_memory():
        progress = _TimedLoop(task, draft, plan, cluster, checkpoint).run()
    draft.cpu().requires_grad_(False)
    return progress.step * BATCH, (time.monotonic() - started) / 60


def frozen_layers(draft: Draft) -> list[nn.Module]:
    """A pretrained network's layers of large maps, and its depthwise ones. They are slow, and have least to learn."""
    if isinstance(draft.trunk, ViT) or len(draft.spec.taps) < 2:
        return []
    modules = list(draft.trunk.backbone.modules())
    *_, last = draft.trunk.backbone.get_submodule(draft.spec.taps[-2]).modules()
    layers = [module for module in modules[: modules.index(last) + 1] if [*module.parameters(recurse=False)]]
    variances = (layer.get_buffer("running_var") for layer in layers if isinstance(layer, nn.BatchNorm2d))
    untrained = any((variance == 1).all() for variance in variances)
    depthwise = [module for module in modules if isinstance(module, nn.Conv2d) and module.groups > 1]
    return [] if untrained else layers + depthwise


def distillation_loss(logits: Tensor, targets: Tensor, multilabel: bool = False) -> Tensor:
    """Returns the KL divergence from the original, plus a share of the logits' squared error."""
    ours, theirs = (as_choices(values / TEMPERATURE, multilabel).log_softmax(-1) for values in (logits, targets))
    divergence = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    errors = logits - targets
    if not multilabel:  # adding one number to all classes changes no answer
        errors = errors - errors.mean(-1, keepdim=True)
    return TEMPERATURE**2 * divergence + LOGIT_WEIGHT * errors.square().mean()
