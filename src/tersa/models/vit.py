"""The one vision transformer. Every supported family is imported into it."""

import copy
import math
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.models.layers import AttentionPool, Block, SwappedBlock, new_norm
from tersa.models.positions import Placement, followed, placement, resampled_positions
from tersa.models.schedules import feasible
from tersa.models.spec import Reduction, Spec
from tersa.nn.clca import AggregationHead, CacheStep, patch_mean
from tersa.nn.reducers import find_reducer
from tersa.nn.reducers.base import Reducer, Site, take


class State(NamedTuple):
    """What passes from block to block. B images, N tokens, D channels."""

    x: Tensor  # (B, N, D)
    sizes: Tensor | None  # (B, N), once a token may stand for more or less than one patch
    cache: Tensor  # (B, any, D), CLCA's
    summaries: Tensor  # (B, any, D), for CLCA's head
    loss: Tensor  # (B,), the reducers' own
    holders: Tensor | None = None  # (B, patches): after a reduction, the patch token that holds each, if that matters


class ViT(nn.Module):
    """(B, C, H, W) pixels in; logits, an embedding or tokens out."""

    rotary: Tensor | None

    in_float32 = ("rotary",)  # where the rest is in half precision

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        arch, clca = spec.architecture, spec.clca
        self.spec, self.preprocess, self.labels = spec, spec.preprocess, spec.labels
        self.embed = nn.Linear(arch.channels * arch.patch_size[0] * arch.patch_size[1], arch.width)
        self.patch_norm = new_norm(arch, arch.width) if arch.patch_norm else None
        self.positions = nn.Parameter(torch.zeros(1, math.prod(arch.position_grid), arch.width))
        self.prefix = nn.Parameter(torch.zeros(1, arch.prefix, arch.width))  # their positions are added in
        self.register = nn.Parameter(torch.zeros(1, 1, arch.width)) if clca and clca.register_token else None
        self.register_buffer("rotary", torch.zeros(3, arch.width // arch.heads // 2) if arch.rotary else None)
        self.input_norm = new_norm(arch, arch.width) if arch.input_norm else None
        self.blocks = nn.ModuleList(_blocks(spec))
        self.own_grid, self.removals = arch.grid, [before - after for before, after in spec.reduction.steps(arch)]
        self.cache_steps = _cache_steps(spec)
        self.norm = self.attention_pool = self.projection = self.head = self.aggregation = self.correction = None
        self.summarized: set[int] = (
            set()
        )  # the blocks whose class token goes to the aggregation head, or the correction
        if clca and clca.head and arch.outputs:
            self.summarized = {stage - 1 for stage in (*clca.stages, arch.depth)}
            self.aggregation = AggregationHead(arch.width, len(self.summarized), arch.outputs)
        else:
            self.norm = new_norm(arch, arch.width) if arch.final_norm != "none" else None
            self.attention_pool = AttentionPool(arch) if arch.pooling == "attention" else None
            self.projection = nn.Linear(arch.pooled_width, arch.projection) if arch.projection else None
            self.head = nn.Linear(arch.projection or arch.pooled_width, arch.outputs) if arch.outputs else None
        if blocks := spec.reduction.head_blocks:
            self.summarized = {block - 1 for block in blocks}
            self.correction = nn.Linear(len(blocks) * arch.width, spec.output_shape[0])
            for weight in self.correction.parameters():
                nn.init.zeros_(weight)

    @classmethod
    def blank(cls, spec: Spec) -> Self:
        """A model whose weights take no memory, unless a layer that is not ours might need their values."""
        with torch.random.fork_rng([]), torch.device("cpu" if spec.architecture.mixing else "meta"):
            return cls(spec)

    @classmethod
    def from_weights(cls, spec: Spec, weights: dict[str, Tensor]) -> Self:
        """A model in eval mode that holds these very tensors."""
        model = cls.blank(spec)
        model.load_state_dict(weights, assign=True)
        return model.eval()

    def reduced(self, reduction: Reduction, correction: dict[str, Tensor] | None = None) -> Self:
        """The same weights, shared, under another reduction. A correction fits only one, so it stays behind."""
        weights = {name: weight for name, weight in self.state_dict().items() if not name.startswith("correction.")}
        weights |= {f"correction.{name}": weight for name, weight in (correction or {}).items()}
        return self.from_weights(self.spec.model_copy(update={"reduction": reduction}), weights)

    def forward(self, pixel_values: Tensor) -> Tensor:
        sized = self.sized_for(pixel_values)
        return sized.finish(sized.advance(sized.start(sized.unwrapped(pixel_values))))

    def sized_for(self, pixel_values: Tensor) -> Self:
        """Itself or, for another image size, a view of the same weights whose blocks keep the same shares of tokens."""
        arch, size = self.spec.architecture, tuple(pixel_values.shape[2:])
        if not arch.any_size or self.spec.wrapper or len(size) != 2 or size == arch.image_size:
            return self
        resized = arch.model_copy(update={"image_size": size})
        if not resized.patches:
            raise TersaError(f"An image of {size} pixels is smaller than one patch, {arch.patch_size}.")
        view, count = copy.copy(self), resized.patches
        view.spec = self.spec.model_copy(update={"architecture": resized})
        view.preprocess, view.removals = self.preprocess.model_copy(update={"crop": size}), []
        for block, (_, kept) in zip(self.blocks, self.spec.reduction.steps(arch), strict=True):
            left = count
            if isinstance(block.reducer, Reducer):
                [left] = feasible(count, [kept * resized.patches / arch.patches], block.reducer.fewest)
            view.removals.append(count - left)
            count = left
        return view

    def patch_positions(self) -> Tensor:
        """(1, patches, D)"""
        arch = self.spec.architecture
        return resampled_positions(self.positions, arch.any_size, arch.grid) if arch.any_size else self.positions

    def unwrapped(self, pixel_values: Tensor) -> Tensor:
        """What `start` takes: the input, after whatever the user's own module does to it first."""
        wrapper = self.spec.wrapper
        return wrapper.before.run(pixel_values) if wrapper and wrapper.before else pixel_values

    def leading(self) -> Tensor:
        """The tokens that go before the patches."""
        return self.prefix if self.register is None else torch.cat([self.prefix, self.register], 1)

    def start(self, pixel_values: Tensor) -> State:
        x = self.embed(self.patches(pixel_values))
        x = (x if self.patch_norm is None else self.patch_norm(x)) + self.patch_positions()
        x = torch.cat([self.leading().expand(x.shape[0], -1, -1), x], 1)
        if self.input_norm is not None:
            x = self.input_norm(x)
        return State(x, None, x[:, :0], x[:, :0], x.new_zeros(x.shape[0]))

    def advance(self, state: State, first: int = 0, stop: int | None = None) -> State:
        """Through blocks[first:stop]."""
        x, sizes, cache, summaries, loss, holders = state
        arch = self.spec.architecture
        for index in range(len(self.blocks))[first:stop]:
            x, reduced = self.blocks[index](x, sizes, self.placement(x, holders, index), self.removals[index])
            if reduced is not None:
                sizes, loss = reduced.sizes, loss if reduced.loss is None else loss + reduced.loss
                if arch.follows_patches:
                    if holders is None:
                        holders = torch.arange(arch.patches, device=x.device).expand(x.shape[0], -1)
                    holders = followed(holders, reduced.destinations, self.spec.protected[index])
            if index in self.summarized:
                summary = x[:, :1] if arch.class_token else patch_mean(x, sizes, self.spec.protected[index])
                summaries = torch.cat([summaries, summary], 1)
            if index in self.cache_steps:
                x, sizes, cache = self.cache_steps[index](x, sizes, cache)
        return State(x, sizes, cache, summaries, loss, holders)

    def placement(self, x: Tensor, holders: Tensor | None, block: int) -> Placement:
        return placement(self.spec.architecture, self.own_grid, self.rotary, holders, self.spec.protected[block], x)

    def finish(self, state: State) -> Tensor:
        if self.aggregation is not None:
            return self.aggregation(state.summaries)
        output = self.read_out(state)
        return output if self.correction is None else output + self.correction(state.summaries.flatten(1))

    def read_out(self, state: State) -> Tensor:
        """The model's own output, from the last block."""
        x, sizes, arch, wrapper = state.x, state.sizes, self.spec.architecture, self.spec.wrapper
        if not arch.pools:
            x = self.in_place(x if self.norm is None else self.norm(x), state.holders)
            return wrapper.after.run(x[:, wrapper.spread(arch)]) if wrapper and wrapper.after else x
        if self.norm is None:
            x = self.pool(x, sizes)
        elif arch.final_norm == "before_pooling":
            x = self.pool(self.norm(x), sizes)
        else:
            x = self.norm(self.pool(x, sizes))
        x = x if self.projection is None else self.projection(x)
        x = nn.functional.normalize(x) if arch.cosine_head else x
        return x if self.head is None else self.head(x)

    def in_place(self, x: Tensor, holders: Tensor | None) -> Tensor:
        """The prefix and, if they are read, the patches, each as the token that holds it. A dropped one is zero."""
        arch = self.spec.architecture
        prefix, patches = x[:, : arch.prefix], x[:, self.spec.protected[-1] :]
        if arch.tokens_read:
            return prefix
        if holders is not None:
            patches = take(nn.functional.pad(patches, (0, 0, 1, 0)), holders + 1)
        return torch.cat([prefix, patches], 1)

    def patches(self, pixel_values: Tensor) -> Tensor:
        arch = self.spec.architecture
        if not self.spec.wrapper:
            self.preprocess.check_batch(pixel_values.shape)
        (rows, columns), (height, width) = arch.grid, arch.patch_size
        cells = pixel_values[..., : rows * height, : columns * width].reshape(
            -1, arch.channels, rows, height, columns, width
        )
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


def _blocks(spec: Spec) -> list[nn.Module]:
    arch, reduction = spec.architecture, spec.reduction
    steps = reduction.steps(arch)
    if len(steps) != arch.depth:
        raise TersaError(f"A schedule for this model has {arch.depth - 1} token counts: one per block but the last.")
    blocks = list[nn.Module]()
    for number, ((before, after), protected) in enumerate(zip(steps, spec.protected, strict=True), 1):
        reducer = None
        if after != before:
            reducer = find_reducer(str(reduction.reducer))(Site(protected, arch.heads, arch.width, after))
            if not reducer.fewest(before) <= after < before:
                raise TersaError(
                    f"Block {number} gets {before} patch tokens, so {reduction.reducer} can leave "
                    f"{reducer.fewest(before)} to {before} of them, not {after}."
                )
        queries = spec.queries_in_last_block if number == arch.depth else None
        if arch.mixing:
            blocks.append(SwappedBlock(arch, arch.mixing, number - 1, queries))
        else:
            blocks.append(Block(arch, number - 1, reducer, queries))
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
