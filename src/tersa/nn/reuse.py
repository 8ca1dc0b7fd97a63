"""Reuse Attention (arXiv 2412.02344), its ablations, and the multi-head layer that it replaces."""

from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.nn.convolutions import ConvNorm, MixedDepthwise
from tersa.nn.maps import check_heads, check_map, from_heads, to_heads
from tersa.nn.multi_head import attention_weights, mean_weights
from tersa.nn.timm_protocol import apply_options, real_keys

VALUE_KERNELS = 1, 3, 5, 7
QUERY_KERNEL = 7
SHORT = 256  # up to this many positions, attention is one plain product
UNSEEN = -1e4  # a bias that leaves a key no weight, and that half precision can hold
BLOCK = 1024  # queries at a time, so that without gradients memory grows with N and not N²


class OffsetAttention(nn.Module):
    """softmax(QKᵀ / √D + bias) V, then ReLU and a projection. The bias is learned per absolute offset.

    Offsets of `span` or more share the last bias. A subclass says where Q, K and V come from.
    """

    output: nn.Module

    def __init__(self, dim: int, maps: int, span: int, causal: bool = False) -> None:
        super().__init__()
        self.dim, self.maps, self.span, self.causal = dim, maps, span, causal
        self.bias = nn.Parameter(torch.zeros(maps, span, span))

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        check_map(x, self.dim)
        queries, keys, values = (to_heads(part, self.maps) for part in self.project(x))
        mixed = self._mixed(queries, keys, values, *x.shape[2:])
        return self.output(from_heads(mixed, *x.shape[2:]).relu())

    def received(self, x: Tensor) -> Tensor:
        """(B, H, W): the attention that each position gets, as a mean over the queries."""
        queries, keys, _ = (to_heads(part, self.maps) for part in self.project(x))
        return mean_weights(queries, keys, self._biases(*x.shape[2:]).flip(1).flatten(1, 2)).unflatten(1, x.shape[2:])

    def _mixed(self, queries: Tensor, keys: Tensor, values: Tensor, height: int, width: int) -> Tensor:
        biases = self._biases(height, width)
        if keys.shape[2] <= SHORT:
            return _attend(queries, keys, values, biases.flip(1))
        return self._attend_in_blocks(queries, keys, values, biases)

    def _biases(self, height: int, width: int) -> Tensor:
        """(maps, query rows, query columns, keys), last row first. That order lets it be a view of a small strip."""
        table: Tensor = self.bias
        if height == 1:  # a row is walked as a column, in which a block can end anywhere
            height, width, table = width, height, table.mT
        down, across = torch.arange(1 - height, height, device=table.device), torch.arange(width, device=table.device)
        apart = (across[:, None] - across).abs()
        strip = table[:, down.abs().clamp_max(self.span - 1)[:, None], apart.clamp_max(self.span - 1)[:, None]]
        if self.causal:
            strip = strip.masked_fill(down[:, None] > 0, -torch.inf)
        return strip.flatten(2).unfold(2, height * width, width).transpose(1, 2)

    def _attend_in_blocks(self, queries: Tensor, keys: Tensor, values: Tensor, biases: Tensor) -> Tensor:
        """The queries are put in the biases' order, which spares a copy of N × N biases."""
        height, width = biases.shape[1:3]
        queries, step, blocks = queries.unflatten(2, (height, width)).flip(2), min(max(BLOCK // width, 1), height), []
        attend = _attend
        if queries.is_cpu and not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            attend = partial(_attend_within, scratch=keys.new_empty(keys.shape[:3].numel() * step * width))
        for first in range(0, height, step):
            rows, seen = slice(first, first + step), slice(height - first if self.causal else None)
            block = queries[:, :, rows].flatten(2, 3)
            block = attend(block, keys[:, :, seen], values[:, :, seen], biases[:, rows, :, seen])
            blocks.append(block.unflatten(2, (-1, width)).flip(2))
        return (torch.cat(blocks[::-1], 2) if len(blocks) > 1 else blocks[0]).flatten(2, 3)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, biases: Tensor) -> Tensor:
    mask = biases.flatten(1, 2)
    if torch.onnx.is_in_onnx_export():  # there the channels come first, so this order needs no transposing
        return (values.mT @ attention_weights(queries, keys, mask).mT).mT
    # The CPU's fused kernel needs keys as wide as the values, and padding them costs all that reuse saves.
    if queries.is_cpu and (keys.shape[-1] != values.shape[-1] or torch.is_grad_enabled()):
        return attention_weights(queries, keys, mask) @ values
    mask = _packed(mask.to(queries.dtype))
    return F.scaled_dot_product_attention(_packed(queries), _packed(keys), _packed(values), mask)


def _packed(x: Tensor) -> Tensor:
    """`contiguous` lets an axis of length one keep any stride, and a GPU's kernel then finds it misaligned."""
    return x.contiguous().view(-1).view(x.shape)


def _attend_within(queries: Tensor, keys: Tensor, values: Tensor, biases: Tensor, scratch: Tensor) -> Tensor:
    """`_attend`, with the map kept in `scratch`. Fresh memory for each block would take longer than QKᵀ itself."""
    logits = scratch[: queries.shape[:3].numel() * keys.shape[2]].view(*queries.shape[:3], -1)
    logits.unflatten(2, biases.shape[1:3]).copy_(biases)
    scaled = (queries * queries.shape[-1] ** -0.5).to(keys.dtype)
    logits.flatten(0, 1).baddbmm_(scaled.flatten(0, 1), keys.flatten(0, 1).mT)
    return torch.softmax(logits, -1, out=logits) @ values


class ReuseAttention(OffsetAttention):
    """One attention map serves all heads, which differ by the kernel that filters their values.

    Takes maps (B, dim, H, W) or sequences (B, N, dim), and returns the same shape, to be added to the input: the
    output starts at zero. A `causal` layer takes only sequences. Their first `prefix` tokens skip the filters. The
    others are a row, or the patches of a `grid`. It also takes the keywords of timm's `attn_layer`.
    """

    dropout: nn.Module

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        causal: bool = False,
        prefix: int = 0,
        grid: tuple[int, int] | None = None,
        span: int = 7,
        **timm_options: Any,
    ) -> None:
        check_heads(dim, num_heads)
        if prefix < 0 or span < 1:
            raise TersaError(f"prefix must be at least 0 and span at least 1, not {prefix} and {span}.")
        if causal and grid:
            raise TersaError("A causal layer reads its tokens as a row, so it takes no grid.")
        super().__init__(dim, 1, span, causal)
        self.prefix, self.grid, width = prefix, grid, max(dim // 4, 1)
        # BatchNorm's statistics would carry later tokens into earlier ones, so a causal layer has none.
        pointwise = partial(nn.Conv2d, kernel_size=1) if causal else ConvNorm
        self.query, self.key = pointwise(dim, width), pointwise(dim, width)
        self.query_filter = (
            MixedDepthwise(width, [QUERY_KERNEL], causal)
            if causal
            else ConvNorm(width, width, QUERY_KERNEL, groups=width)
        )
        self.value_filters = MixedDepthwise(dim, list(islice(cycle(VALUE_KERNELS), num_heads)), causal)
        self.output = pointwise(dim, dim)
        for weight in getattr(self.output, "norm", self.output).parameters():
            nn.init.zeros_(weight)
        apply_options(self, **timm_options)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        """`mask`, (B, N) or (B, H, W), is false or 0 at padding. The output there is zero."""
        real = real_keys(mask, attn_mask, is_causal, self.causal)
        self._check(x, real)
        if x.ndim == 4:
            return self._on_map(x, None if real is None else real[:, None])
        row = x.unflatten(1, (1, -1)).permute(0, 3, 1, 2)
        return self._on_map(row, None if real is None else real[:, None, None])[:, :, 0].mT

    def project(self, x: Tensor, real: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        x = x if real is None else x.masked_fill(~real, 0)
        queries = self._filtered(self.query_filter, _on_real(self.query, x, real), real)
        return queries, _on_real(self.key, x, real), self._filtered(self.value_filters, x, real)

    def _on_map(self, x: Tensor, real: Tensor | None) -> Tensor:
        queries, keys, values = (to_heads(part, self.maps) for part in self.project(x, real))
        if real is not None:
            queries, keys = _hiding(queries, keys, ~real.flatten(1))
        if self.grid:
            among_patches = self._biases(*self.grid).flip(1).flatten(1, 2)
            mixed = _attend(queries, keys, values, F.pad(among_patches, (self.prefix, 0, self.prefix, 0))[:, None])
        else:
            mixed = self._mixed(queries, keys, values, *x.shape[2:])
        return self.dropout(_on_real(self.output, from_heads(mixed, *x.shape[2:]).relu(), real))

    def _filtered(self, filters: nn.Module, x: Tensor, real: Tensor | None) -> Tensor:
        if self.prefix >= x.shape[3]:
            return x
        if not (self.prefix or self.grid):
            return _on_real(filters, x, real)
        filtered = _on_real(filters, self._after_prefix(x), None if real is None else self._after_prefix(real))
        return torch.cat([x[..., : self.prefix], filtered.flatten(2)[:, :, None]], 3)

    def _after_prefix(self, row: Tensor) -> Tensor:
        return row[:, :, 0, self.prefix :].unflatten(2, self.grid or (1, -1))

    def _check(self, x: Tensor, real: Tensor | None) -> None:
        if x.ndim == 3 or self.causal or self.prefix or self.grid:
            tokens = self.prefix + self.grid[0] * self.grid[1] if self.grid else None
            if x.ndim != 3 or x.shape[2] != self.dim or tokens not in (None, x.shape[1]):
                shape = f"(batch, {tokens or 'tokens'}, {self.dim})"
                raise TersaError(f"This layer takes sequences of shape {shape}, not {tuple(x.shape)}.")
        else:
            check_map(x, self.dim)
        positions = x.shape[:2] if x.ndim == 3 else (x.shape[0], *x.shape[2:])
        if real is not None and real.shape != positions:
            raise TersaError(f"The mask needs the shape {tuple(positions)}, not {tuple(real.shape)}.")


def _on_real(layer: nn.Module, x: Tensor, real: Tensor | None) -> Tensor:
    """Runs a layer, and blanks the padding, which stays out of BatchNorm's statistics. `real` is (B, 1, H, W)."""
    if real is None:
        return layer(x)
    if not (isinstance(layer, ConvNorm) and layer.training):
        return layer(x).masked_fill(~real, 0)
    positions = layer.conv(x).permute(0, 2, 3, 1)
    normed = layer.norm(positions[real[:, 0]][..., None, None]).flatten(1)
    return normed.new_zeros(positions.shape).index_put((real[:, 0],), normed).permute(0, 3, 1, 2)


def _hiding(queries: Tensor, keys: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
    """Adds a channel that puts `UNSEEN` on the logits of padded keys, which spares a mask of B × N × N."""
    width = queries.shape[3]
    queries = F.pad(queries * ((width + 1) / width) ** 0.5, (0, 1), value=(width + 1) ** 0.5)
    hidden = (UNSEEN * padding.to(keys.dtype))[:, None, :, None].expand(*keys.shape[:3], 1)
    return queries, torch.cat([keys, hidden], 3)


class ReuseAblation(ReuseAttention):
    """Reuse Attention, with a part taken away and all else kept.

    Not `shared`, each head makes a map from its slice of the same Q and K. Not `filtered`, every value kernel has
    size 1. Not `attending`, each position sees only itself.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        span: int = 7,
        shared: bool = True,
        filtered: bool = True,
        attending: bool = True,
        **place: Any,
    ) -> None:
        super().__init__(dim, num_heads, span=span, **place)
        if not shared:
            check_heads(dim // 4, num_heads)
            self.maps, self.bias = num_heads, nn.Parameter(torch.zeros(num_heads, span, span))
        if not filtered:
            self.value_filters = MixedDepthwise(dim, [1] * num_heads)
        if not attending:
            self.bias.requires_grad_(False).fill_(UNSEEN)[:, 0, 0] = 0


class OwnMapsAttention(OffsetAttention):
    """What Reuse Attention replaces: each head has its own projections and its own map."""

    def __init__(self, dim: int, num_heads: int, span: int = 7) -> None:
        check_heads(dim, num_heads)
        super().__init__(dim, num_heads, span)
        self.qkv, self.output = ConvNorm(dim, 3 * dim), ConvNorm(dim, dim, gain=0)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = self.qkv(x).chunk(3, 1)
        return queries, keys, values
