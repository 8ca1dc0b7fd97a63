"""A vision transformer's layers: attention, the MLP, and the block in which a reducer sits."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.models.attentions import NO_ATTENTION, VitPlace, vit_attention
from tersa.models.positions import Placement, bias_rows, resampled_bias, rotated
from tersa.models.sequence.spec import Mixing
from tersa.models.spec import Activation, Architecture
from tersa.nn.multi_head import attend, attention_weights
from tersa.nn.reducers.base import Reduced, Reducer, Tokens

# Mean attention is estimated from every sixth query, so that the attention itself stays on the fused kernel.
QUERY_STRIDE = 6
NOWHERE = Placement()

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "relu": F.relu,
}


def new_norm(arch: Architecture, width: int) -> nn.LayerNorm | nn.RMSNorm:
    """Builds the architecture's kind of normalisation."""
    return (nn.RMSNorm if arch.norm == "rms" else nn.LayerNorm)(width, arch.norm_eps)


class Attention(nn.Module):
    """Of a block or, with no `block`, of the pooling."""

    def __init__(self, arch: Architecture, block: int | None = None) -> None:
        super().__init__()
        inside = block is not None
        self.heads = arch.heads if inside else arch.pool_heads or arch.heads
        self.interleaved = arch.rotary == "interleaved"
        keys, values = (arch.width,) * 2 if block is None else (arch.heads * w for w in arch.head_widths_of(block))
        self.query, self.key, self.value = (nn.Linear(arch.width, width) for width in (keys, keys, values))
        self.query_norm, self.key_norm = (
            new_norm(arch, keys // self.heads) if inside and arch.qk_norm else None for _ in range(2)
        )
        self.relative_bias = (
            nn.Parameter(torch.zeros(bias_rows(arch.grid), self.heads)) if inside and arch.relative_bias else None
        )
        self.norm = new_norm(arch, values) if inside and arch.attention_norm else None
        self.out = nn.Linear(values, arch.width)
        self.widths = keys, keys, values
        self.joined: nn.Module | None = None

    def join(self) -> None:
        """Makes one product of those for the queries, the keys and the values. It suits only self-attention."""
        parts = self.query, self.key, self.value
        self.joined = nn.Linear(self.query.in_features, sum(self.widths), device="meta")
        weights = {name: torch.cat([getattr(part, name) for part in parts]) for name in ("weight", "bias")}
        self.joined.load_state_dict(weights, assign=True)
        del self.query, self.key, self.value

    def projected(self, readers: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        if self.joined is None:
            return self.query(readers), self.key(x), self.value(x)
        return self.joined(x).split(self.widths, -1)

    def forward(
        self, readers: Tensor, x: Tensor, sizes: Tensor | None, at: Placement = NOWHERE
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The output, the queries, the keys and the values. A token of size s counts as s copies of itself."""
        queries, keys, values = self.projected(readers, x)
        queries, keys = self.placed(queries, self.query_norm, at), self.placed(keys, self.key_norm, at)
        q = self.split(queries)
        k = self.split(keys)
        v = self.split(values)
        rows = slice(readers.shape[1])
        if sizes is not None and sizes.requires_grad:
            mixed = _masked_attention(q, k, v, sizes, self.bias(None, at, rows))
        else:
            bias = self.bias(sizes, at, rows)
            mixed = attend(q, k, v, None if bias is None else bias.to(k.dtype))
        mixed = mixed.transpose(1, 2).flatten(2)
        return self.out(mixed if self.norm is None else self.norm(mixed)), queries, keys, values

    def placed(self, x: Tensor, norm: nn.Module | None, at: Placement) -> Tensor:
        """Queries or keys, normalised and rotated."""
        x = x.unflatten(-1, (self.heads, -1))
        x = x if norm is None else norm(x).to(x.dtype)
        return (x if at.rotation is None else rotated(x, at.rotation, self.interleaved)).flatten(2)

    def bias(self, sizes: Tensor | None, at: Placement, rows: slice) -> Tensor | None:
        """What is added to these queries' logits."""
        counted = None if sizes is None else sizes.log()[:, None, None]
        if self.relative_bias is None or at.offsets is None or at.grids is None:
            return counted
        relative = resampled_bias(self.relative_bias, *at.grids)[at.offsets[:, rows]].permute(0, 3, 1, 2)
        return relative if counted is None else relative + counted

    def sampled_map(self, queries: Tensor, keys: Tensor, sizes: Tensor, at: Placement = NOWHERE) -> Tensor:
        """(B, N / QUERY_STRIDE, N): some rows of the attention map, mean over heads."""
        rows = slice(0, queries.shape[1], QUERY_STRIDE)
        weights = attention_weights(self.split(queries[:, rows]), self.split(keys), self.bias(sizes, at, rows))
        return weights.mean(1)

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor | None = None) -> Tensor:
    """For a mask that is being learned, where log(0) would have no gradient. A masked token still sees itself."""
    itself = torch.eye(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    logits = (q * q.shape[-1] ** -0.5) @ k.mT + (0 if bias is None else bias)
    weights = logits.softmax(-1, torch.float32) * torch.where(itself, 1, mask[:, None, None])
    return (weights / weights.sum(-1, keepdim=True).clamp_min(1e-6)).to(v.dtype) @ v


class Mlp(nn.Module):
    def __init__(self, arch: Architecture, hidden: int, gated: bool = False, normed: bool = False) -> None:
        super().__init__()
        self.activation = arch.activation
        self.gate = nn.Linear(arch.width, hidden) if gated else None
        self.up = nn.Linear(arch.width, hidden)
        self.norm = new_norm(arch, hidden) if normed else None
        self.down = nn.Linear(hidden, arch.width)

    def forward(self, x: Tensor) -> Tensor:
        activate = ACTIVATIONS[self.activation]
        hidden = activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x)
        return self.down(hidden if self.norm is None else self.norm(hidden))


class Block(nn.Module):
    """Attention, then token reduction, then the MLP. With `queries`, only that many leading tokens go on."""

    def __init__(self, arch: Architecture, index: int, reducer: Reducer | None, queries: int | None) -> None:
        super().__init__()
        self.norm1 = new_norm(arch, arch.width)
        self.attention = Attention(arch, index)
        self.reducer = reducer
        self.norm2 = new_norm(arch, arch.width)
        self.mlp = Mlp(arch, arch.mlp_width, arch.gated_mlp, arch.mlp_norm)
        self.queries, self.class_token = queries, arch.class_token

    def forward(self, x: Tensor, sizes: Tensor | None, at: Placement, remove: int) -> tuple[Tensor, Reduced | None]:
        """The tokens, and what the reducer did."""
        normed, reduced = self.norm1(x), None
        attended, queries, keys, contents = self.attention(normed[:, : self.queries], normed, sizes, at)
        x = x[:, : self.queries] + attended
        if self.reducer is not None and remove:
            sizes = torch.ones(x.shape[:2], device=x.device) if sizes is None else sizes
            rows = self.attention.sampled_map(queries, keys, sizes.detach(), at)
            mean = rows.mean(1)
            reduced = self.reducer(
                Tokens(x, keys, contents, sizes, rows[:, 0] if self.class_token else mean, mean), remove
            )
            x = reduced.values
        return x + self.mlp(self.norm2(x)), reduced


class SwappedBlock(nn.Module):
    """A block with another attention, or with none. It keeps all tokens, or only its `queries`."""

    reducer = None

    def __init__(self, arch: Architecture, mixing: Mixing, index: int, queries: int | None) -> None:
        super().__init__()
        attends = mixing.attention != NO_ATTENTION
        place = VitPlace(arch.width, arch.heads, arch.prefix, arch.grid, mixing, index)
        self.norm1 = new_norm(arch, arch.width) if attends else None
        self.attention = vit_attention(place) if attends else None
        self.norm2 = new_norm(arch, arch.width)
        self.mlp = Mlp(arch, arch.mlp_width, arch.gated_mlp, arch.mlp_norm)
        self.queries = queries

    def forward(self, x: Tensor, *_: object) -> tuple[Tensor, None]:
        if self.attention is not None and self.norm1 is not None:
            x = x + self.attention(self.norm1(x))
        x = x[:, : self.queries]
        return x + self.mlp(self.norm2(x)), None


class AttentionPool(nn.Module):
    """One learned query reads the sequence, as in SigLIP."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.zeros(1, 1, arch.width))
        self.attention = Attention(arch)
        self.norm = new_norm(arch, arch.width) if arch.pool_mlp else None
        self.mlp = Mlp(arch, arch.pool_mlp_width or arch.mlp_width) if arch.pool_mlp else None

    def forward(self, x: Tensor, sizes: Tensor | None) -> Tensor:
        pooled = self.attention(self.probe.expand(x.shape[0], -1, -1), x, sizes)[0][:, 0]
        return pooled if self.norm is None or self.mlp is None else pooled + self.mlp(self.norm(pooled))
