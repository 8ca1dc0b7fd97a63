"""The one vision transformer. Every supported family is imported into it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.models.spec import Activation, Architecture, Reduction, Spec
from tersa.nn.clca import AggregationHead, CacheStep, patch_mean
from tersa.nn.reducers import find_reducer
from tersa.nn.reducers.base import Reducer, Site, Tokens

# Mean attention is estimated from every sixth query, so that the attention itself stays on the fused kernel.
QUERY_STRIDE = 6
# Up to this length, plain products train two to six times faster on a CPU than the fused kernel's backward pass.
PLAIN_TRAINING_LENGTH = 320

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "relu": F.relu,
}


class State(NamedTuple):
    """What passes from block to block. B images, N tokens, D channels."""

    x: Tensor  # (B, N, D)
    sizes: Tensor | None  # (B, N), once a token may stand for more or less than one patch
    cache: Tensor  # (B, any, D), CLCA's
    summaries: Tensor  # (B, any, D), for CLCA's head
    loss: Tensor  # (B,), the reducers' own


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
            mixed = _attention(q, k, v, None if sizes is None else sizes.log()[:, None, None].to(k.dtype))
        return self.out(mixed.transpose(1, 2).flatten(2)), queries, keys, values

    def sampled_map(self, queries: Tensor, keys: Tensor, sizes: Tensor) -> Tensor:
        """(B, N / QUERY_STRIDE, N): some rows of the attention map, mean over heads."""
        queries, keys = self.split(queries[:, ::QUERY_STRIDE]), self.split(keys)
        logits = (queries * keys.shape[-1] ** -0.5) @ keys.mT + sizes.log()[:, None, None]
        return logits.softmax(-1).mean(1)

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


def _attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    if not (q.requires_grad and q.is_cpu and k.shape[2] <= PLAIN_TRAINING_LENGTH):
        return F.scaled_dot_product_attention(q, k, v, bias)
    logits = (q * q.shape[-1] ** -0.5) @ k.mT
    return (logits if bias is None else logits + bias).softmax(-1) @ v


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


class ViT(nn.Module):
    """(B, 3, H, W) pixels in; logits, or an embedding, out."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        arch, clca = spec.architecture, spec.clca
        self.spec, self.preprocess, self.labels = spec, spec.preprocess, spec.labels
        self.embed = nn.Linear(3 * arch.patch_size[0] * arch.patch_size[1], arch.width)
        self.positions = nn.Parameter(torch.zeros(1, arch.patches, arch.width))
        self.prefix = nn.Parameter(torch.zeros(1, arch.prefix, arch.width))  # their positions are added in
        self.register = nn.Parameter(torch.zeros(1, 1, arch.width)) if clca and clca.register_token else None
        self.input_norm = nn.LayerNorm(arch.width, arch.norm_eps) if arch.input_norm else None
        self.blocks = nn.ModuleList(_blocks(spec))
        self.cache_steps = _cache_steps(spec)
        self.norm = self.attention_pool = self.head = self.aggregation = None
        self.summarized: set[int] = set()  # the blocks whose class token goes to the aggregation head
        if clca and clca.head and arch.outputs:
            self.summarized = {stage - 1 for stage in (*clca.stages, arch.depth)}
            self.aggregation = AggregationHead(arch.width, len(self.summarized), arch.outputs)
        else:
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
        return self.finish(self.advance(self.start(pixel_values)))

    def start(self, pixel_values: Tensor) -> State:
        x = self.embed(self.patches(pixel_values)) + self.positions
        leading = self.prefix if self.register is None else torch.cat([self.prefix, self.register], 1)
        x = torch.cat([leading.expand(x.shape[0], -1, -1), x], 1)
        if self.input_norm is not None:
            x = self.input_norm(x)
        return State(x, None, x[:, :0], x[:, :0], x.new_zeros(x.shape[0]))

    def advance(self, state: State, first: int = 0, stop: int | None = None) -> State:
        """Through blocks[first:stop]."""
        x, sizes, cache, summaries, loss = state
        for index in range(len(self.blocks))[first:stop]:
            x, sizes, reducer_loss = self.blocks[index](x, sizes)
            if reducer_loss is not None:
                loss = loss + reducer_loss
            if index in self.summarized:
                has_class = self.spec.architecture.class_token
                summary = x[:, :1] if has_class else patch_mean(x, sizes, self.spec.protected[index])
                summaries = torch.cat([summaries, summary], 1)
            if index in self.cache_steps:
                x, sizes, cache = self.cache_steps[index](x, sizes, cache)
        return State(x, sizes, cache, summaries, loss)

    def finish(self, state: State) -> Tensor:
        if self.aggregation is not None:
            return self.aggregation(state.summaries)
        x, sizes = state.x, state.sizes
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
        start = 0 if arch.pool_prefix else self.spec.protected[-1]
        if self.attention_pool is not None:
            return self.attention_pool(x[:, start:], None if sizes is None else sizes[:, start:])
        mean = patch_mean(x, sizes, start)[:, 0]
        return mean if arch.pooling == "mean" else torch.cat([x[:, 0], mean], 1)


def is_in_block(name: str) -> bool:
    """Whether the module of this name belongs to a block's attention or MLP."""
    return name.startswith("blocks.") and ".reducer" not in name


def _blocks(spec: Spec) -> list[Block]:
    arch, reduction = spec.architecture, spec.reduction
    steps = reduction.steps(arch)
    if len(steps) != arch.depth:
        raise TersaError(f"A schedule for this model has {arch.depth - 1} token counts: one per block but the last.")
    blocks = []
    for number, ((before, after), protected) in enumerate(zip(steps, spec.protected, strict=True), 1):
        reducer = None
        if after != before:
            reducer = find_reducer(str(reduction.reducer))(Site(protected, arch.heads, arch.width, after))
            if not reducer.fewest(before) <= after < before:
                raise TersaError(
                    f"Block {number} gets {before} patch tokens, so {reduction.reducer} can leave "
                    f"{reducer.fewest(before)} to {before} of them, not {after}."
                )
        blocks.append(
            Block(
                arch, number - 1, reducer, before - after, spec.queries_in_last_block if number == arch.depth else None
            )
        )
    return blocks


def _cache_steps(spec: Spec) -> dict[int, CacheStep]:
    arch, clca = spec.architecture, spec.clca
    if clca is None or not clca.cached:
        return {}
    places = zip(spec.protected[:-1], clca.releases(arch.depth), strict=False)
    return {
        index: CacheStep(clca.cached, arch.prefix, protected, release, clca.late_fill)
        for index, (protected, release) in enumerate(places)
    }
