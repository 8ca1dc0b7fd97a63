"""Cross-layer cache aggregation (CLCA), arXiv 2501.00243. B images, N tokens, D channels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn


def patch_mean(x: Tensor, sizes: Tensor | None, start: int) -> Tensor:
    """Returns (B, 1, D): the mean of the tokens from `start` on, each counted by its size."""
    if sizes is None:
        return x[:, start:].mean(1, keepdim=True)
    sizes = sizes[:, None, start:]
    # In training, a mask may leave no token.
    return (sizes / sizes.sum(-1, keepdim=True).clamp_min(1)).to(x.dtype) @ x[:, start:]


@dataclass(frozen=True)
class CacheStep:
    """What the cache does after one block: it may empty into the sequence, and then it takes in that block's tokens."""

    cached: Sequence[str]  # of "mean" and "register"
    register: int  # its position
    protected: int  # where the patch tokens begin
    release: int  # how many tokens the cache holds, if it empties here; else 0
    late_fill: bool

    def __call__(self, x: Tensor, sizes: Tensor | None, cache: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        fresh = torch.cat(
            [
                patch_mean(x, sizes, self.protected) if kind == "mean" else x[:, self.register, None]
                for kind in self.cached
            ],
            1,
        )
        if not self.release:
            return x, sizes, torch.cat([cache, fresh], 1)
        if self.late_fill:
            cache = fresh.repeat(1, self.release // len(self.cached), 1)
        if sizes is not None:
            sizes = self._insert(sizes, sizes.new_ones(cache.shape[:2]))
        return self._insert(x, cache), sizes, fresh

    def _insert(self, sequence: Tensor, tokens: Tensor) -> Tensor:
        # Attention knows no order, so they go before the patches, where reducers leave them alone.
        return torch.cat([sequence[:, : self.protected], tokens, sequence[:, self.protected :]], 1)


class AggregationHead(nn.Module):
    """(B, G, D), the class token at G depths, to (B, classes)."""

    def __init__(self, width: int, depths: int, classes: int) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm1d(width)
        self.depthwise = nn.Conv1d(width, 2 * width, depths, groups=width, bias=False)
        self.norm2 = nn.BatchNorm1d(2 * width)
        self.pointwise = nn.Linear(2 * width, classes)

    def forward(self, stacked: Tensor) -> Tensor:
        mixed = self.norm2(self.depthwise(self.norm1(stacked.mT)))
        return self.pointwise(nn.functional.gelu(mixed[..., 0]))
