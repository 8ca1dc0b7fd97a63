"""Tersa's own reducer for deep cuts: any token may join any other, so no two that matter are forced together."""

import torch
from torch import Tensor

from tersa.nn.precision import full_precision
from tersa.nn.reducers.base import Reduced, Reducer, Tokens, positions, smallest, survivors, take
from tersa.nn.reducers.ward import mean_of_full_length

BARRED = 1e30  # above any cost, and finite even when multiplied by a rank


class Peaks(Reducer):
    """Keeps the tokens that have no heavier one like them, and merges each of the rest into the cheapest of those.

    cost = |vᵢ − vⱼ|² · wᵢwⱼ / (wᵢ + wⱼ), on the attention's values, with `ward`'s weights.
    """

    any_length = True

    def forward(self, tokens: Tokens, remove: int) -> Reduced:
        values, sizes, prefix = tokens.values, tokens.sizes, self.prefix
        with full_precision(values):
            with torch.no_grad():
                weights = (sizes * (tokens.class_attention + tokens.mean_attention)).clamp_min(1e-12).sqrt()
                contents = tokens.contents[:, prefix:].to(weights.dtype)
                homes = _clusters(contents @ contents.mT, weights[:, prefix:], remove)
                homes = torch.cat([positions(sizes)[:, :prefix], homes + prefix], 1)
                members = _members(homes, sizes.shape[1] - remove, sizes.dtype)
            merged = mean_of_full_length(_shares(members, weights)[0], values.to(weights.dtype))
            return Reduced(merged.to(values.dtype), (members @ sizes[..., None])[..., 0], homes)


def _clusters(products: Tensor, weights: Tensor, remove: int) -> Tensor:
    """In two rounds: in one, a token can count on a neighbour that is itself about to go."""
    if isinstance(remove, int) and remove == 1:  # an empty first round would change nothing
        return _merge(products, weights, 1)
    early = remove // 2
    first = _merge(products, weights, early)
    shares, totals = _shares(_members(first, weights.shape[1] - early, weights.dtype), weights)
    return _merge(shares @ products @ shares.mT, totals, remove - early).gather(1, first)


def _merge(products: Tensor, weights: Tensor, remove: int) -> Tensor:
    """Each token's new place, from the (B, N, N) dot products of their values."""
    places, ease = positions(weights), 1 / weights
    squares = products.flatten(1).gather(1, places * (weights.shape[1] + 1))
    costs = (squares[..., None] + squares[:, None] - 2 * products) / (ease[..., None] + ease[:, None])
    ranks = places.scatter(1, smallest(ease, weights.shape[1]), places).to(costs.dtype)
    # As arithmetic, since ONNX Runtime takes a comparison and a choice one number at a time.
    barred = (ranks[:, None] + 1 - ranks[..., None]).relu() * BARRED
    gone = smallest((costs + barred).amin(-1), remove)
    _, homes = survivors(weights, gone)
    # Not axis −1, which older ONNX Runtimes get wrong if no token goes.
    targets = (take(costs, gone) + (homes < 0)[:, None] * BARRED).argmin(2)
    return homes.scatter(1, gone, homes.gather(1, targets))


def _members(homes: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """(B, count, N): 1 where a token belongs to a cluster."""
    blank = torch.zeros(homes.shape[0], count, homes.shape[1], dtype=dtype, device=homes.device)
    return blank.scatter(1, homes[:, None], torch.ones_like(homes[:, None], dtype=dtype))


def _shares(members: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's share of its cluster, and the clusters' weights."""
    weighted = members * weights[:, None]
    totals = weighted.sum(-1)
    return weighted / totals[..., None], totals
