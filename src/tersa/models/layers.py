"""A vision transformer's layers: attention, the MLP, and the block in which a reducer sits."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.models.spec import Activation, Architecture
from tersa.nn.multi_head import attend
from tersa.nn.reducers.base import Reducer, Tokens

# Mean attention is estimated from every sixth query, so that the attention itself stays on the fused kernel.
QUERY_STRIDE = 6

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "relu": F.relu,
}


class Attention(nn.Module):
    def __init__(self, arch: Architecture, block: int | None = None) -> None:
        super().__init__()
        self.heads = arch.heads
        keys, values = (arch.width,) * 2 if block is None else (arch.heads * w for w in arch.head_widths_of(block))
        self.query, self.key, self.value = (nn.Linear(arch.width, width) for width in (keys, keys, values))
        self.out = nn.Linear(values, arch.width)

    def forward(self, readers: Tensor, x: Tensor, sizes: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The output, the queries, the keys and the values. A token of size s counts as s copies of itself."""
        queries, keys, values = self.query(readers), self.key(x), self.value(x)
        q, k, v = self.split(queries), self.split(keys), self.split(values)
        if sizes is not None and sizes.requires_grad:
            mixed = _masked_attention(q, k, v, sizes)
        else:
            mixed = attend(q, k, v, None if sizes is None else sizes.log()[:, None, None].to(k.dtype))
        return self.out(mixed.transpose(1, 2).flatten(2)), queries, keys, values

    def sampled_map(self, queries: Tensor, keys: Tensor, sizes: Tensor) -> Tensor:
        """(B, N / QUERY_STRIDE, N): some rows of the attention map, mean over heads."""
        queries, keys = self.split(queries[:, ::QUERY_STRIDE]), self.split(keys)
        logits = (queries * keys.shape[-1] ** -0.5) @ keys.mT + sizes.log()[:, None, None]
        return logits.softmax(-1).mean(1)

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """For a mask that is being learned, where log(0) would have no gradient. A masked token still sees itself."""
    itself = torch.eye(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    weights = ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1, torch.float32) * torch.where(
        itself, 1, mask[:, None, None]
    )
    return (weights / weights.sum(-1, keepdim=True).clamp_min(1e-6)).to(v.dtype) @ v


class Mlp(nn.Module):
    def __init__(self, arch: Architecture, hidden: int, gated: bool = False) -> None:
        super().__init__()
        self.activation = arch.activation
        self.gate = nn.Linear(arch.width, hidden) if gated else None
        self.up = nn.Linear(arch.width, hidden)
        self.down = nn.Linear(hidden, arch.width)

    def forward(self, x: Tensor) -> Tensor:
        activate = ACTIVATIONS[self.activation]
        return self.down(activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """Attention, then `remove` tokens fewer, then the MLP. With `queries`, only that many leading tokens go on."""

    def __init__(
        self, arch: Architecture, index: int, reducer: Reducer | None, remove: int, queries: int | None
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(arch.width, arch.norm_eps)
        self.attention = Attention(arch, index)
        self.reducer = reducer
        self.norm2 = nn.LayerNorm(arch.width, arch.norm_eps)
        self.mlp = Mlp(arch, arch.mlp_width, arch.gated_mlp)
        self.remove, self.queries, self.class_token = remove, queries, arch.class_token

    def forward(self, x: Tensor, sizes: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The tokens, their sizes, and the reducer's loss."""
        normed, loss = self.norm1(x), None
        attended, queries, keys, contents = self.attention(normed[:, : self.queries], normed, sizes)
        x = x[:, : self.queries] + attended
        if self.reducer is not None:
            sizes = torch.ones(x.shape[:2], device=x.device) if sizes is None else sizes
            rows = self.attention.sampled_map(queries, keys, sizes.detach())
            mean = rows.mean(1)
            x, sizes, _, loss = self.reducer(
                Tokens(x, keys, contents, sizes, rows[:, 0] if self.class_token else mean, mean), self.remove
            )
        return x + self.mlp(self.norm2(x)), sizes, loss


class AttentionPool(nn.Module):
    """One learned query reads the sequence, as in SigLIP."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.zeros(1, 1, arch.width))
        self.attention = Attention(arch)
        self.norm = nn.LayerNorm(arch.width, arch.norm_eps)
        self.mlp = Mlp(arch, arch.pool_mlp_width or arch.mlp_width)

    def forward(self, x: Tensor, sizes: Tensor | None) -> Tensor:
        pooled = self.attention(self.probe.expand(x.shape[0], -1, -1), x, sizes)[0]
        return (pooled + self.mlp(self.norm(pooled)))[:, 0]
