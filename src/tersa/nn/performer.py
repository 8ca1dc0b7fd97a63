"""Performer's positive random features (arXiv 2009.14794), a baseline whose cost is linear in the length."""

import torch
from torch import Tensor, nn

from tersa.nn.precision import full_precision, widened
from tersa.nn.state import State

BLOCK = 64  # tokens that meet each other directly, in the causal form
FLOOR = 1e-6  # under every feature, so that no sum is zero


class Sums(State):
    total: Tensor | None = None  # Σ φ(k) [v, 1]ᵀ, as (B, heads, features, D + 1)


class Performer(nn.Module):
    """exp(q · k / √D) ≈ φ(q) · φ(k). Takes (B, heads, N, D), and is causal if it is given sums to carry on."""

    directions: Tensor

    def __init__(self, width: int, features: int) -> None:
        super().__init__()
        rotations = nn.init.orthogonal_(torch.empty(features, width))
        lengths = torch.randn(features, width).norm(dim=1, keepdim=True)
        self.register_buffer("directions", nn.functional.normalize(rotations) * lengths)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, sums: Sums | None = None) -> Tensor:
        with full_precision(values):
            asked, offered = self._exponents(queries).softmax(-1) + FLOOR, self._exponents(keys).exp() + FLOOR
            counted = nn.functional.pad(values.to(asked.dtype), (0, 1), value=1)
            mixed = asked @ (offered.mT @ counted) if sums is None else _causally(asked, offered, counted, sums)
        return (mixed[..., :-1] / mixed[..., -1:]).to(values.dtype)

    def _exponents(self, x: Tensor) -> Tensor:
        x = widened(x) * x.shape[-1] ** -0.25
        return x @ self.directions.T.to(x.dtype) - x.square().sum(-1, keepdim=True) / 2


def _causally(asked: Tensor, offered: Tensor, values: Tensor, sums: Sums) -> Tensor:
    blocks = []
    for queries, keys, own in zip(*(x.split(BLOCK, 2) for x in (asked, offered, values)), strict=True):
        near, added = (queries @ keys.mT).tril() @ own, keys.mT @ own
        blocks.append(near if sums.total is None else near + queries @ sums.total)
        sums.total = added if sums.total is None else sums.total + added
    return torch.cat(blocks, 2)
