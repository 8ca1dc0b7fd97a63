"""A light decoder, which makes one map of a backbone's maps."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

NARROWEST, WIDEST = 32, 128


class Decoder(nn.Module):
    """A feature pyramid (arXiv 1612.03144) that ends at its largest map. It starts with an output of zeros."""

    def __init__(self, channels: Sequence[int], outputs: int) -> None:
        super().__init__()
        width = min(max(outputs, NARROWEST), WIDEST)
        self.laterals = nn.ModuleList(_normalised(one, width, 1) for one in channels)
        self.mixing = _normalised(width, width, 3)
        self.head = nn.Conv2d(width, outputs, 1)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """The maps run from the largest to the smallest."""
        *larger, x = (lateral(one) for lateral, one in zip(self.laterals, maps, strict=True))
        for one in reversed(larger):
            x = one + F.interpolate(x, one.shape[2:])
        return self.head(self.mixing(x.relu()).relu())


def _normalised(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs))
