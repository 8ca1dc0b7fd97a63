"""Bipartite merging: the plumbing that `tome` and `ward` share."""

import torch
from torch import Tensor

from tersa.nn.reducers.base import Reduced, Reducer, Tokens, smallest, survivors, take


class Merger(Reducer):
    """Splits the patch tokens into alternating sets, and merges the first set's cheapest into their best matches."""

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
        return per_token[:, self.prefix :: 2], per_token[:, self.prefix + 1 :: 2]

    def forward(self, tokens: Tokens, remove: int) -> Reduced:
        values, sizes = tokens.values, tokens.sizes
        with torch.no_grad(), torch.autocast("cuda" if values.is_cuda else "cpu", enabled=False):
            cost, match = self.costs(tokens).min(-1)
        cheapest = smallest(cost, remove)
        sources = self.prefix + 2 * cheapest
        targets = self.prefix + 1 + 2 * match.gather(1, cheapest)

        # One row per merge, holding its target's whole group. So only the 2R tokens involved are multiplied,
        # and no scatter has to add up repeated indices, which exports wrongly.
        members = torch.cat([sources, targets], 1)
        groups = torch.cat([targets[:, :, None] == targets[:, None], sources[:, :, None] == sources[:, None]], 2)
        weights = groups.to(sizes.dtype) * sizes.gather(1, members)[:, None]
        totals = weights.sum(-1)
        merged = self.blend((weights / totals[..., None]).to(values.dtype), take(values, members))

        kept, destinations = survivors(sizes, sources)
        is_target, merge = (kept[:, :, None] == targets[:, None]).float().max(-1)
        rows = torch.where(is_target > 0, values.shape[1] + merge, kept)
        return Reduced(
            take(torch.cat([values, merged], 1), rows),
            torch.cat([sizes, totals], 1).gather(1, rows),
            destinations.scatter(1, sources, destinations.gather(1, targets)),
        )
