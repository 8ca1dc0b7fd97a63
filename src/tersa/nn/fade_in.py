"""Adds a block to a trained network without changing what the network computes."""

import torch
from torch import Tensor, nn


class FadeIn(nn.Module):
    """x + gate · (block(x) − x) on maps (B, channels, H, W), with a learned gate per channel that starts at zero."""

    def __init__(self, block: nn.Module, channels: int) -> None:
        super().__init__()
        self.block, self.gate = block, nn.Parameter(torch.zeros(channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gate * (self.block(x) - x)
