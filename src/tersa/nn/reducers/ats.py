"""Adaptive token sampling (ATS), arXiv 2111.15667."""

import torch

from tersa.nn.precision import full_precision
from tersa.nn.reducers.base import Reduced, Reducer, Tokens, positions, take

ABSENT = 1e-30  # a size that attention ignores, and whose logarithm is finite


class ATS(Reducer):
    """Draws tokens at fixed quantiles of class attention × value norm. One drawn twice counts once.

    So the count varies by image. A repeat keeps its slot, with no size, so that shapes stay fixed.
    """

    any_length = True

    def forward(self, tokens: Tokens, remove: int) -> Reduced:
        order = positions(tokens.sizes)
        count = order.shape[1] - self.prefix - remove
        with torch.no_grad(), full_precision(tokens.values):
            scores = tokens.class_attention * torch.linalg.vector_norm(tokens.contents.float(), dim=-1)
            scores = torch.where(order < self.prefix, 0, scores)
            quantiles = (torch.arange(count, device=order.device) + 0.5) / count * scores.sum(1, keepdim=True)
            drawn = (scores.cumsum(1)[:, None] < quantiles[..., None]).sum(-1).clamp_min(self.prefix)
        kept = torch.cat([order[:, : self.prefix], drawn], 1)
        first = (kept[..., None] == kept[:, None]).int().argmax(-1) == positions(kept)
        slots = (kept[:, None] == order[..., None]).int()
        return Reduced(
            take(tokens.values, kept),
            torch.where(first, tokens.sizes.gather(1, kept), ABSENT),
            torch.where(slots.amax(-1) > 0, slots.argmax(-1), -1),
        )
