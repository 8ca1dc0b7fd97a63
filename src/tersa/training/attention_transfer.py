"""Attention transfer: before the whole ViT trains, each new attention learns to give what the old one gave."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tersa.models.hooks import watching
from tersa.models.vit import ViT
from tersa.training.cluster import Precision
from tersa.training.inputs import Pixels
from tersa.training.loop import Loop, Plan, Task

STEPS, LEARNING_RATE = 200, 1e-2
TOKENS, MOST_IMAGES = 800, 4  # in a step; each token is an example


class _Transfer(Task):
    """Each layer reads the original's own tokens, so its errors do not add up, and no MLP needs a gradient."""

    def __init__(self, original: ViT, pixels: Pixels, size: int) -> None:
        self.original, self.pixels, self.size = original, pixels, size

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[Tensor]:
        count = len(self.pixels.views)
        return self.pixels.batches([[index % count for index in rows] for rows in indices], view=1)

    def loss(self, model: nn.ModuleList, batch: Tensor) -> Tensor:
        calls = list[tuple[Tensor, Tensor]]()
        attentions = [block.get_submodule("attention") for block in self.original.blocks]
        with torch.no_grad(), watching(attentions, lambda _, given, found: calls.append((given[1], found[0]))):
            self.original(batch)
        errors = [_relative_error(layer(x), wanted) for layer, (x, wanted) in zip(model, calls, strict=True)]
        return torch.stack(errors).mean()

    def parameter_groups(self, model: nn.ModuleList) -> list[dict[str, Any]]:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return [{"params": trained, "lr": LEARNING_RATE, "weight_decay": 0.0}]


def _relative_error(found: Tensor, wanted: Tensor) -> Tensor:
    return (found.float() - wanted.float()).square().mean() / wanted.float().square().mean().clamp_min(1e-12)


class _TransferLoop(Loop):
    def title(self, epoch: int) -> str:
        return "Fitting the new attention to the old"


def transfer_attention(model: ViT, original: ViT, pixels: Pixels, seed: int, precision: Precision) -> None:
    """Trains the model's attentions in place. `original` must compute every token in every block."""
    layers = nn.ModuleList(block.get_submodule("attention") for block in model.blocks)
    cluster = pixels.cluster
    batch = min(max(round(TOKENS / model.spec.architecture.patches), 1), MOST_IMAGES) * cluster.size
    task = _Transfer(original.to(cluster.device), pixels, STEPS * batch)
    _TransferLoop(task, layers, Plan(1, batch, precision, seed, select=False), cluster).run()
