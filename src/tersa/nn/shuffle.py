"""Shuffle Attention (arXiv 2102.00240), a baseline of Local-Global Attention."""

import torch
from torch import Tensor, nn

from tersa.nn.maps import check_heads


class ShuffleAttention(nn.Module):
    """In each group of channels, half are gated by their mean and half pixel by pixel. Then the groups are mixed."""

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        check_heads(channels, 2 * groups)
        self.groups, half = groups, channels // (2 * groups)
        self.gains = nn.Parameter(torch.zeros(2, half, 1, 1))
        self.shifts = nn.Parameter(torch.ones(2, half, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        halves = x.unflatten(1, (self.groups, 2, -1))
        means = halves.mean((4, 5), keepdim=True)
        centred = halves[:, :, 1] - means[:, :, 1]
        normed = centred * (centred.square().mean((3, 4), keepdim=True) + 1e-5).rsqrt()
        evidence = torch.stack([means[:, :, 0].expand_as(normed), normed], 2)
        gated = (halves * (self.gains * evidence + self.shifts).sigmoid()).flatten(1, 3)
        return gated.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
