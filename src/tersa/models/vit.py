"""The one vision transformer. Every supported family is imported into it."""

from collections.abc import Callable
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.models.spec import Activation, Architecture, Reduction, Spec
from tersa.nn.reducers import find_reducer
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
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.heads = arch.heads
        self.query, self.key, self.value, self.out = (nn.Linear(arch.width, arch.width) for _ in range(4))

    def forward(self, readers: Tensor, x: Tensor, sizes: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the queries and the keys. A token of size s counts as s copies of itself."""
        queries, keys = self.query(readers), self.key(x)
        bias = None if sizes is None else sizes.log()[:, None, None].to(keys.dtype)
        mixed = F.scaled_dot_product_attention(self.split(queries), self.split(keys), self.split(self.value(x)), bias)
        return self.out(mixed.transpose(1, 2).flatten(2)), queries, keys

    def sampled_map(self, queries: Tensor, keys: Tensor, sizes: Tensor) -> Tensor:
        """(B, N / QUERY_STRIDE, N): some rows of the attention map, mean over heads."""
        queries, keys = self.split(queries[:, ::QUERY_STRIDE]), self.split(keys)
        logits = (queries * keys.shape[-1] ** -0.5) @ keys.mT + sizes.log()[:, None, None]
        return logits.softmax(-1).mean(1)

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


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

    def __init__(self, arch: Architecture, reducer: Reducer | None, remove: int, queries: int | None) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(arch.width, arch.norm_eps)
        self.attention = Attention(arch)
        self.reducer = reducer
        self.norm2 = nn.LayerNorm(arch.width, arch.norm_eps)
        self.mlp = Mlp(arch, arch.mlp_width, arch.gated_mlp)
        self.remove, self.queries, self.class_token = remove, queries, arch.class_token

    def forward(self, x: Tensor, sizes: Tensor | None) -> tuple[Tensor, Tensor | None]:
        normed = self.norm1(x)
        attended, queries, keys = self.attention(normed[:, : self.queries], normed, sizes)
        x = x[:, : self.queries] + attended
        if self.reducer is not None:
            sizes = torch.ones(x.shape[:2], device=x.device) if sizes is None else sizes
            rows = self.attention.sampled_map(queries, keys, sizes)
            mean = rows.mean(1)
            x, sizes, _ = self.reducer(
                Tokens(x, keys, sizes, rows[:, 0] if self.class_token else mean, mean), self.remove
            )
        return x + self.mlp(self.norm2(x)), sizes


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


class ViT(nn.Module):
    """(B, 3, H, W) pixels in; logits, or an embedding, out."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        arch = spec.architecture
        self.spec, self.preprocess, self.labels = spec, spec.preprocess, spec.labels
        self.embed = nn.Linear(3 * arch.patch_size[0] * arch.patch_size[1], arch.width)
        self.positions = nn.Parameter(torch.zeros(1, arch.patches, arch.width))
        self.prefix = nn.Parameter(torch.zeros(1, arch.prefix, arch.width))  # their positions are added in
        self.input_norm = nn.LayerNorm(arch.width, arch.norm_eps) if arch.input_norm else None
        self.blocks = nn.ModuleList(_blocks(spec))
        self.norm = nn.LayerNorm(arch.width, arch.norm_eps) if arch.final_norm != "none" else None
        self.attention_pool = AttentionPool(arch) if arch.pooling == "attention" else None
        self.head = nn.Linear(arch.pooled_width, arch.outputs) if arch.outputs else None

    @classmethod
    def from_weights(cls, spec: Spec, weights: dict[str, Tensor]) -> Self:
        """A model in eval mode that holds these very tensors."""
        with torch.device("meta"):
            model = cls(spec)
        model.load_state_dict(weights, assign=True)
        return model.eval()

    def reduced(self, reduction: Reduction) -> Self:
        """The same weights, shared, under another reduction."""
        return self.from_weights(self.spec.model_copy(update={"reduction": reduction}), self.state_dict())

    def forward(self, pixel_values: Tensor) -> Tensor:
        x = self.embed(self.patches(pixel_values)) + self.positions
        x = torch.cat([self.prefix.expand(x.shape[0], -1, -1), x], 1)
        if self.input_norm is not None:
            x = self.input_norm(x)
        sizes = None
        for block in self.blocks:
            x, sizes = block(x, sizes)
        if self.norm is None:
            x = self.pool(x, sizes)
        elif self.spec.architecture.final_norm == "before_pooling":
            x = self.pool(self.norm(x), sizes)
        else:
            x = self.norm(self.pool(x, sizes))
        return x if self.head is None else self.head(x)

    def patches(self, pixel_values: Tensor) -> Tensor:
        arch = self.spec.architecture
        self.preprocess.check_batch(pixel_values.shape)
        (rows, columns), (height, width) = arch.grid, arch.patch_size
        cells = pixel_values[..., : rows * height, : columns * width].reshape(-1, 3, rows, height, columns, width)
        return cells.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)

    def pool(self, x: Tensor, sizes: Tensor | None) -> Tensor:
        arch = self.spec.architecture
        if arch.tokens_read:
            return x[:, : arch.tokens_read].flatten(1)
        start = 0 if arch.pool_prefix else arch.prefix
        pooled, sizes = x[:, start:], None if sizes is None else sizes[:, start:]
        if self.attention_pool is not None:
            return self.attention_pool(pooled, sizes)
        if sizes is None:
            mean = pooled.mean(1)
        else:
            mean = ((sizes / sizes.sum(1, keepdim=True)).to(x.dtype)[:, None] @ pooled)[:, 0]
        return mean if arch.pooling == "mean" else torch.cat([x[:, 0], mean], 1)


def _blocks(spec: Spec) -> list[Block]:
    arch, reduction = spec.architecture, spec.reduction
    steps = reduction.steps(arch)
    if len(steps) != arch.depth:
        raise TersaError(f"A schedule for this model has {arch.depth - 1} token counts: one per block but the last.")
    blocks = []
    for number, (before, after) in enumerate(steps, 1):
        reducer = None
        if after != before:
            reducer = find_reducer(str(reduction.reducer))(arch.prefix, arch.heads)
            if not reducer.fewest(before) <= after < before:
                raise TersaError(
                    f"Block {number} gets {before} patch tokens, so {reduction.reducer} can leave "
                    f"{reducer.fewest(before)} to {before} of them, not {after}."
                )
        blocks.append(
            Block(arch, reducer, before - after, spec.queries_in_last_block if number == arch.depth else None)
        )
    return blocks
