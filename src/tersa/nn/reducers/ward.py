"""Tersa's own reducer: Ward's clustering criterion on keys, weighted by attention."""

import torch
from torch import Tensor

from tersa.nn.reducers.base import Tokens
from tersa.nn.reducers.merging import Merger


class Ward(Merger):
    """Merges the pairs that disturb attention least: alike in their keys, or little attended to.

    cost = |kᵢ − kⱼ|² · wᵢwⱼ / (wᵢ + wⱼ), where w is the geometric mean of a token's size and the attention it receives.
    """

    def costs(self, tokens: Tokens) -> Tensor:
        first, second = self.sets(tokens.keys.float())
        lengths = _length(first).square() + _length(second).square().mT
        attention = tokens.class_attention + tokens.mean_attention
        first_ease, second_ease = self.sets((tokens.sizes * attention).clamp_min(1e-12).rsqrt())
        return (lengths - 2 * (first @ second.mT)) / (first_ease[:, :, None] + second_ease[:, None])

    def blend(self, shares: Tensor, members: Tensor) -> Tensor:
        return mean_of_full_length(shares, members)


def mean_of_full_length(shares: Tensor, members: Tensor) -> Tensor:
    """A mean is shorter than its members, so later blocks' updates would move it too far. This restores the length."""
    mean = shares @ members
    return mean * (shares @ _length(members) / _length(mean).clamp_min(1e-4))


def _length(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
