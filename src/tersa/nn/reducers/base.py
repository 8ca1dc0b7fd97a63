"""What every token reducer sees and returns."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Tokens(NamedTuple):
    """A sequence between a block's attention and its MLP. B images, N tokens, D channels."""

    values: Tensor  # (B, N, D)
    keys: Tensor  # (B, N, D), all heads side by side
    sizes: Tensor  # (B, N), how many patches each token stands for
    class_attention: Tensor  # (B, N), received from the class token, mean over heads
    mean_attention: Tensor  # (B, N), received on average from all queries


class Reduced(NamedTuple):
    """The M tokens that are left."""

    values: Tensor  # (B, M, D)
    sizes: Tensor  # (B, M)
    destinations: Tensor  # (B, N), where each old token went; -1 if it was dropped


class Reducer(nn.Module):
    """Shortens a sequence, leaving its first `prefix` tokens (class, distillation, registers) alone.

    `forward` is traced to ONNX once for all lengths, so it must not branch on a length or on a value.
    """

    def __init__(self, prefix: int, heads: int) -> None:
        super().__init__()
        self.prefix = prefix
        self.heads = heads

    @staticmethod
    def fewest(patches: int) -> int:
        """The fewest patch tokens that one step can leave."""
        return 1

    def forward(self, tokens: Tokens, remove: int) -> Reduced:
        raise NotImplementedError


def take(values: Tensor, index: Tensor) -> Tensor:
    """Rows `index` (B, M) of `values` (B, N, D)."""
    return nn.functional.embedding(_flat(index, values), values.flatten(0, 1))


def put(values: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """`values` (B, N, D), with its rows `index` (B, M) replaced by `rows` (B, M, D)."""
    return values.flatten(0, 1).index_put((_flat(index, values),), rows.to(values.dtype)).view_as(values)


def _flat(index: Tensor, values: Tensor) -> Tensor:
    """With one index over the whole batch, runtimes copy rows instead of single numbers."""
    return index + torch.arange(values.shape[0], device=index.device)[:, None] * values.shape[1]


def smallest(values: Tensor, count: int) -> Tensor:
    """The positions of each row's `count` smallest values."""
    return values.topk(count, largest=False).indices


def positions(like: Tensor) -> Tensor:
    """0, 1, 2, ... along each row of a (B, N) tensor."""
    return torch.arange(like.shape[1], device=like.device).expand(like.shape)


def survivors(sizes: Tensor, gone: Tensor) -> tuple[Tensor, Tensor]:
    """The positions not in `gone`, in order, and each old position's new one (-1 for those gone)."""
    old = positions(sizes)
    length = old.shape[1]
    kept = smallest(old.scatter(1, gone, gone + length), length - gone.shape[1])
    return kept, torch.full_like(old, -1).scatter(1, kept, positions(kept))
