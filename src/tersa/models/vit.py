"""The one vision transformer. Every supported family is imported into it."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.models.layers import AttentionPool, Block
from tersa.models.spec import Reduction, Spec
from tersa.nn.clca import AggregationHead, CacheStep, patch_mean
from tersa.nn.reducers import find_reducer
from tersa.nn.reducers.base import Site


class State(NamedTuple):
    """What passes from block to block. B images, N tokens, D channels."""

    x: Tensor  # (B, N, D)
    sizes: Tensor | None  # (B, N), once a token may stand for more or less than one patch
    cache: Tensor  # (B, any, D), CLCA's
    summaries: Tensor  # (B, any, D), for CLCA's head
    loss: Tensor  # (B,), the reducers' own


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

    def leading(self) -> Tensor:
        """The tokens that go before the patches."""
        return self.prefix if self.register is None else torch.cat([self.prefix, self.register], 1)

    def start(self, pixel_values: Tensor) -> State:
        x = self.embed(self.patches(pixel_values)) + self.positions
        x = torch.cat([self.leading().expand(x.shape[0], -1, -1), x], 1)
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
