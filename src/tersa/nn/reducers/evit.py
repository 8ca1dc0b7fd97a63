"""EViT, arXiv 2202.07800."""

import torch

from tersa.nn.reducers.base import Reduced, Reducer, Tokens, smallest, survivors, take


class EViT(Reducer):
    """Like topk, plus one token that sums the dropped ones, weighted by class attention."""

    any_length = True

    def forward(self, tokens: Tokens, remove: int) -> Reduced:
        gone = smallest(tokens.class_attention[:, self.prefix :], remove + 1) + self.prefix
        kept, destinations = survivors(tokens.sizes, gone)
        weights = tokens.class_attention.gather(1, gone).to(tokens.values.dtype)
        fused = weights[:, None] @ take(tokens.values, gone)
        return Reduced(
            torch.cat([take(tokens.values, kept), fused], 1),
            torch.cat([tokens.sizes.gather(1, kept), torch.ones_like(tokens.sizes[:, :1])], 1),
            destinations.masked_fill(destinations < 0, kept.shape[1]),
        )
