"""Bipartite merging: the plumbing that `tome` and `ward` share."""

import torch
from torch import Tensor

from tersa.nn.precision import full_precision
from tersa.nn.reducers.base import Reduced, Reducer, Tokens, positions, put, smallest, survivors, take


class Merger(Reducer):
    """Splits the patch tokens into alternating sets, and merges the first set's cheapest into their best matches."""

    any_length = True

    @staticmethod
    def fewest(patches: int) -> int:
        return (patches + 1) // 2

    def costs(self, tokens: Tokens) -> Tensor:
        """(B, first set, second set): the cost of merging each pair."""
        raise NotImplementedError

    def blend(self, shares: Tensor, members: Tensor) -> Tensor:
        """(B, R, D) merged tokens, from each one's `shares` (B, R, K) of the `members` (B, K, D)."""
        return shares @ members

    def sets(self, per_token: Tensor) -> tuple[Tensor, Tensor]:
        # As lookups, since ONNX Runtime copies a strided slice several times more slowly.
        first, second = (
            torch.arange(self.prefix + odd, per_token.shape[1], 2, device=per_token.device) for odd in (0, 1)
        )
        return per_token.index_select(1, first), per_token.index_select(1, second)

    def forward(self, tokens: Tokens, remove: int) -> Reduced:
        values, sizes = tokens.values, tokens.sizes
        with torch.no_grad(), full_precision(values):
            cost, match = self.costs(tokens).min(-1)
        cheapest = smallest(cost, remove)
        sources = self.prefix + 2 * cheapest
        targets = self.prefix + 1 + 2 * match.gather(1, cheapest)

        # One row per merge, holding its target's whole group, so that only the 2R tokens involved are multiplied.
        members = torch.cat([sources, targets], 1)
        same_target = (targets[:, :, None] == targets[:, None]).to(sizes.dtype)
        own = torch.eye(remove, device=sizes.device).expand_as(same_target)
        weights = torch.cat([same_target, own], 2) * sizes.gather(1, members)[:, None]
        totals = weights.sum(-1)
        merged = self.blend((weights / totals[..., None]).to(values.dtype), take(values, members))

        # A group's first row goes to its target, and any other to its own source, which is about to be removed.
        # No index repeats, so every runtime scatters alike.
        slots = torch.where(same_target.argmax(-1) == positions(targets), targets, sources)
        kept, destinations = survivors(sizes, sources)
        return Reduced(
            take(put(values, slots, merged), kept),
            sizes.scatter(1, slots, totals).gather(1, kept),
            destinations.scatter(1, sources, destinations.gather(1, targets)),
        )
