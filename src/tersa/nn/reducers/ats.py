"""Adaptive token sampling (ATS), arXiv 2111.15667."""

import torch

from tersa.nn.reducers.base import Reduced, Reducer, Tokens, full_precision, positions, take

ABSENT = 1e-30  # a size that attention ignores, and whose logarithm is finite


class ATS(Reducer):
    """Draws tokens at fixed quantiles of class attention × value norm. One drawn twice counts once.

    So the count varies by image. A repeat keeps its slot, with no size, so that shapes stay fixed.
    """

    any_length = True

    def forward(self, tokens: Tokens, remove: int) -> Reduced:
        values, sizes = tokens.values[:, self.prefix :], tokens.sizes[:, self.prefix :]
        patches = values.shape[1]
        with torch.no_grad(), full_precision(values):
            scores = tokens.class_attention * torch.linalg.vector_norm(tokens.contents.float(), dim=-1)
            below = scores[:, self.prefix :].cumsum(1)
            quantiles = (torch.arange(patches - remove, device=values.device) + 0.5) / (patches - remove)
            drawn = (below[:, None] < (quantiles * below[:, -1:])[..., None]).sum(-1)
        first = (drawn[..., None] == drawn[:, None]).int().argmax(-1) == positions(drawn)
        slots = (drawn[:, None] == positions(sizes)[..., None]) & first[:, None]
        homes = (slots * (positions(drawn)[:, None] + 1)).sum(-1) - 1
        return self.replaced(tokens, take(values, drawn), torch.where(first, sizes.gather(1, drawn), ABSENT), homes)
