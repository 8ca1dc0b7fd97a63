"""Trains a small model to give the original's outputs."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tersa.certify.images import ImageSet
from tersa.data.augment import turned
from tersa.jobs.speedup.cascade.views import Orientation
from tersa.models.draft import Draft
from tersa.models.vit import ViT
from tersa.progress import track
from tersa.resources import reusing_memory
from tersa.tasks.heads import Head
from tersa.training.checkpoint import Checkpoint
from tersa.training.cluster import Cluster
from tersa.training.loop import Loop, Plan, Task, decays

MIXED_SHARE = 0.75  # of the views
MOST_VIEWS = 64  # of each image; more would only learn them by heart
BATCH_NORM_RATE, RATE = 2e-3, 1e-4  # with BatchNorm, and without
DECODER_RATE = 5e-3

View = tuple[np.ndarray, np.ndarray]  # a picture, and its target


@dataclass
class Imitation(Task):
    """A view's target follows from its picture's, so the original runs once for each image and each mixed view."""

    head: Head
    images: ImageSet
    mixed: ImageSet
    orientations: list[Orientation]
    frozen: list[nn.Module]
    seed: int
    device: torch.device | str = "cpu"

    def __post_init__(self) -> None:
        self.size, self.batch = MOST_VIEWS * len(self.images), self.head.batch

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in indices:
            random = np.random.default_rng([self.seed, *batch])
            mixed = round(MIXED_SHARE * len(batch)) if self.mixed else 0
            plain = self.images[np.array(batch[mixed:]) % len(self.images)]
            blends = self.mixed[random.integers(len(self.mixed) or 1, size=mixed)]
            # A turn changes the original's logits, and a mixed view is there to teach just those.
            upright = [orientation for orientation in self.orientations if orientation[1] == 0]
            views = [*self.oriented(plain, self.orientations, random), *self.oriented(blends, upright, random)]
            pictures, targets = map(np.stack, zip(*self.cropped(views, random), strict=True))
            pixels = self.images.preprocess.normalize(pictures)
            yield torch.from_numpy(pixels).to(self.device), torch.from_numpy(targets).to(self.device)

    def oriented(self, images: ImageSet, among: list[Orientation], random: np.random.Generator) -> Iterator[View]:
        for picture, target in zip(images.pictures, images.original, strict=True):
            orientation = among[random.integers(len(among))]
            yield turned(picture, *orientation), self.head.turned(target, *orientation)

    def cropped(self, views: list[View], random: np.random.Generator) -> Iterator[View]:
        """Draws a crop of each view. They share one size, from which the draft resizes them."""
        cell = self.head.cell
        whole = np.array(self.images.preprocess.crop) // cell
        size = np.ceil(whole * random.uniform(self.head.smallest_crop, 1)).astype(np.int64)
        for picture, target in views:
            start = random.integers(whole - size + 1)
            yield (
                picture[tuple(map(slice, cell * start, cell * (start + size)))],
                self.head.cropped(target, start, size),
            )

    def loss(self, model: Draft, batch: tuple[Tensor, Tensor]) -> Tensor:
        pixels, targets = batch
        for layer in self.frozen:
            layer.eval()
        return self.head.loss(model, model.raw_output(model.resized(pixels)), targets)

    def parameter_groups(self, model: Draft) -> list[dict[str, Any]]:
        rate = BATCH_NORM_RATE if not isinstance(model.trunk, ViT) and model.trunk.batch_norms() else RATE
        new = set(model.new_layers.parameters())
        return [
            {
                "params": [
                    x for name, x in model.learner.named_parameters() if (x in new, decays(name, x)) == (is_new, decay)
                ],
                "lr": DECODER_RATE if is_new else rate,
                "weight_decay": 0.02 * decay,
            }
            for is_new in ([False, True] if new else [False])
            for decay in (True, False)
        ]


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
    draft.to(cluster.device).learner.requires_grad_()
    for layer in task.frozen:
        layer.requires_grad_(False)
    plan = Plan(1, task.batch, "fp32", task.seed, select=False, seconds=60 * minutes)
    with cluster.own_generators(), torch.enable_grad(), reusing_memory():
        progress = _TimedLoop(task, draft, plan, cluster, checkpoint).run()
    draft.cpu().requires_grad_(False)
    return progress.step * plan.batch, (time.monotonic() - started) / 60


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
