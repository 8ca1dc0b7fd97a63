"""What every token reducer sees and returns."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn


class Site(NamedTuple):
    """Where in a model a reducer sits."""

    prefix: int  # the leading tokens that it must leave alone: class, distillation, registers and CLCA's
    heads: int
    width: int
    keep: int  # the patch tokens that it leaves


class Tokens(NamedTuple):
    """A sequence between a block's attention and its MLP. B images, N tokens, D channels."""

    values: Tensor  # (B, N, D)
    keys: Tensor  # (B, N, K), all heads side by side
    contents: Tensor  # (B, N, V), the attention's own values, likewise
    sizes: Tensor  # (B, N), how many patches each token stands for
    class_attention: Tensor  # (B, N), received from the class token, mean over heads
    mean_attention: Tensor  # (B, N), received on average from all queries


class Reduced(NamedTuple):
    """The M tokens that are left."""

    values: Tensor  # (B, M, D)
    sizes: Tensor  # (B, M)
    destinations: Tensor  # (B, N), where each old token went; -1 if it was dropped
    loss: Tensor | None = None  # (B,), added to the training loss


class Reducer(nn.Module):
    """Makes a sequence `remove` tokens shorter, and leaves its first `prefix` tokens alone.

    `forward` is traced to ONNX, so it must not branch on a tensor's values.
    """

    # True if it has no weights and never branches on a length: then one trace serves every length.
    any_length: ClassVar[bool] = False

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site, self.prefix = site, site.prefix

    @staticmethod
    def fewest(patches: int) -> int:
        """The fewest patch tokens that one step can leave."""
        return 1

    def forward(self, tokens: Tokens, remove: int) -> Reduced:
        raise NotImplementedError

    def dropped(self, tokens: Tokens, scores: Tensor, remove: int) -> Reduced:
        """Drops the patch tokens with the lowest `scores` (B, N)."""
        kept, destinations = survivors(tokens.sizes, smallest(scores[:, self.prefix :], remove) + self.prefix)
        return Reduced(take(tokens.values, kept), tokens.sizes.gather(1, kept), destinations)

    def replaced(self, tokens: Tokens, values: Tensor, sizes: Tensor, homes: Tensor) -> Reduced:
        """The prefix, then new patch tokens. `homes` says which of them each old one went to, or -1."""
        return Reduced(
            torch.cat([tokens.values[:, : self.prefix], values.to(tokens.values.dtype)], 1),
            torch.cat([tokens.sizes[:, : self.prefix], sizes], 1),
            torch.cat(
                [positions(tokens.sizes)[:, : self.prefix], torch.where(homes < 0, homes, homes + self.prefix)], 1
            ),
        )


def take(values: Tensor, index: Tensor) -> Tensor:
    """Rows `index` (B, M) of `values` (B, N, D)."""
    return nn.functional.embedding(_flat(index, values), values.flatten(0, 1))


def put(values: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """Replaces the rows `index` (B, M) of `values` (B, N, D) with `rows` (B, M, D)."""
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
