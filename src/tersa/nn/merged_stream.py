"""A vision tower's blocks on fewer tokens, for a model that needs every patch after each block."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.nn.multi_head import attend, attention_weights
from tersa.nn.reducers.base import Reducer, Tokens, take

QUERY_STRIDE = 16  # of the queries whose attention guides a reducer

Layer = Callable[[Tensor], Tensor]


class BlockParts(NamedTuple):
    """Of a block that normalises before its attention and before its MLP."""

    heads: int
    project: Callable[[Tensor], tuple[Tensor, ...]]  # from the tokens to queries, keys and values
    out: Layer
    mlp: Layer


class Stream(NamedTuple):
    """B pictures of N patches, held by M tokens."""

    patches: Tensor  # (B, N, D)
    tokens: Tensor  # (B, M, D)
    sizes: Tensor | None = None  # (B, M), once they differ from one
    holders: Tensor | None = None  # (B, N), each patch's token, or -1 if it was dropped
    rotation: Tensor | None = None  # (B, N, 2 · head width): each patch's cosines, then its sines

    def through(self, block: BlockParts, reducer: Reducer, keep: int) -> "Stream":
        """Runs a block, and leaves `keep` patch tokens, or as near as the reducer can get in one step."""
        queries, keys, values = (x.unflatten(2, (block.heads, -1)).transpose(1, 2) for x in block.project(self.tokens))
        if self.rotation is not None:
            rotation = self._means(self.rotation)
            queries, keys = _rotated(queries, rotation), _rotated(keys, rotation)
        bias = None if self.sizes is None else self.sizes.log()[:, None, None].to(keys.dtype)
        stream = self._plus(block.out(attend(queries, keys, values, bias).transpose(1, 2).flatten(2)))
        count = self.tokens.shape[1] - reducer.prefix
        if (remove := count - max(keep, reducer.fewest(count))) > 0:
            rows = attention_weights(queries[:, :, ::QUERY_STRIDE], keys, bias).float().mean(1)
            sizes = rows.new_ones(len(rows), rows.shape[2]) if self.sizes is None else self.sizes
            keys, values = (x.transpose(1, 2).flatten(2) for x in (keys, values))
            from_class = rows[:, 0] if reducer.prefix else rows.mean(1)
            reduced = reducer(Tokens(stream.tokens, keys, values, sizes, from_class, rows.mean(1)), remove)
            moved = reduced.destinations
            holders = moved if self.holders is None else F.pad(moved, (1, 0), value=-1).gather(1, self.holders + 1)
            stream = stream._replace(tokens=reduced.values, sizes=reduced.sizes, holders=holders)
        return stream._plus(block.mlp(stream.tokens))

    def _plus(self, update: Tensor) -> "Stream":
        """Each patch gets its token's update, and so keeps what set it apart from the others in that token."""
        if self.holders is None:
            tokens = self.tokens + update
            return self._replace(patches=tokens, tokens=tokens)
        patches = take(F.pad(update, (0, 0, 1, 0)), self.holders + 1).add_(self.patches)
        return self._replace(patches=patches, tokens=self.tokens + update)

    def _means(self, per_patch: Tensor) -> Tensor:
        """For each token. A rotation's frequency fades out where its patches disagree on it."""
        if self.holders is None:
            return per_patch
        blank = per_patch.new_zeros(len(per_patch), 1 + self.tokens.shape[1], per_patch.shape[2])
        places = (self.holders + 1)[..., None].expand_as(per_patch)
        return blank.scatter_reduce(1, places, per_patch, "mean", include_self=False)[:, 1:]


def _rotated(x: Tensor, rotation: Tensor) -> Tensor:
    (cos, sin), (first, second) = rotation[:, None].chunk(2, 3), x.chunk(2, 3)
    return (x * cos + torch.cat([-second, first], 3) * sin).to(x.dtype)
