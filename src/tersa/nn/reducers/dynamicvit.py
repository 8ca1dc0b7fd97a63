"""DynamicViT, arXiv 2106.02034."""

import torch
from torch import Tensor, nn

from tersa.nn.reducers.base import Reduced, Reducer, Site, Tokens, positions

RATIO_WEIGHT = 2.0


class DynamicViT(Reducer):
    """Keeps the tokens that a small MLP scores highest, from their own and the pooled features.

    In training nothing is removed: a Gumbel-softmax draw sets sizes to 0 or 1, which masks attention, and a loss holds
    the share kept to the schedule's.
    """

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        width = site.width
        self.features = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
        self.decide = nn.Sequential(
            nn.Linear(width, width // 2),
            nn.GELU(),
            nn.Linear(width // 2, width // 4),
            nn.GELU(),
            nn.Linear(width // 4, 2),
        )

    def forward(self, tokens: Tokens, remove: int) -> Reduced:
        logits = self.logits(tokens)
        if not self.training:
            return self.dropped(tokens, logits[..., 0] - logits[..., 1], remove)
        drawn = nn.functional.gumbel_softmax(logits[:, self.prefix :], hard=True)[..., 0]
        kept = drawn * tokens.sizes[:, self.prefix :]
        loss = RATIO_WEIGHT * (kept.mean(1) - self.site.keep / kept.shape[1]).square()
        return Reduced(
            tokens.values, torch.cat([tokens.sizes[:, : self.prefix], kept], 1), positions(tokens.sizes), loss
        )

    def logits(self, tokens: Tokens) -> Tensor:
        """(B, N, 2): to keep, and to drop."""
        own, shared = self.features(tokens.values).chunk(2, -1)
        present = tokens.sizes[:, self.prefix :, None]
        pooled = (shared[:, self.prefix :] * present).sum(1, keepdim=True) / present.sum(1, keepdim=True).clamp_min(1)
        return self.decide(torch.cat([own, pooled.to(own.dtype).expand_as(shared)], -1)).float()
