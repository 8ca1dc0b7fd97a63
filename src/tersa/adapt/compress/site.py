"""What takes the place of one attention's softmax(QKᵀ)V."""

from typing import Any, Final, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from tersa.models.sequence.spec import MAX_DECODER_STEPS, DecoderName, PhiName
from tersa.nn.causal import attend_causally
from tersa.nn.csat import DECODERS, PHIS
from tersa.nn.csat.layer import attend_by_group
from tersa.nn.csat.memory import Layout, Memory
from tersa.nn.csat.phi import Moments, Rows, Sizes
from tersa.nn.csat.scored import ScoredMemory
from tersa.nn.state import Groups, KeyValues, State

MIN_BUDGET, MAX_BUDGET = 8, 2**20
COMPRESSION_VERSION: Final = 2
MOST_ROWS = 512  # after an exact prefill, as merging them takes their square
FIRST_TOKENS = 4  # on which pretrained models park the attention that they do not need


class Compression(BaseModel, frozen=True, extra="forbid"):
    """Saved in config.json, under `tersa_compression`."""

    format_version: Literal[1, 2] = COMPRESSION_VERSION
    budget: int = Field(ge=MIN_BUDGET, le=MAX_BUDGET)
    layers: tuple[int | str, ...] | None = None
    phi: PhiName = "clusters"
    learned: bool = False
    decoder: DecoderName = "none"
    decoder_steps: int = Field(2, ge=1, le=MAX_DECODER_STEPS)
    seed: int = Field(0, ge=0, lt=2**32)
    prefill: Literal["streaming", "exact"] = "streaming"  # which is what version 1 means

    @property
    def layout(self) -> Layout:
        first, block = min(FIRST_TOKENS, self.budget // 4), self.budget // 8
        if self.prefill == "exact":
            rows = min(self.budget // 3, MOST_ROWS)
            block = max(self.budget // 16, 1)
            recent = max(self.budget // 12, 1)
            return Layout(first, rows, block, recent, best=self.budget - first - rows - block - recent)
        # `latest` forgets a block at a time, which costs nothing, so a small block keeps its budget full.
        leaving = max(block // 8, 1) if self.phi == "latest" else block
        return Layout(first, rows=self.budget - first - leaving - block, block=leaving, recent=block)


class Source(KeyValues):
    """The rows of an encoder's output, or of an encoder's own input."""

    def __init__(self) -> None:
        super().__init__()
        self.bias: Tensor | None = None
        self.tokens = 0

    def hold(self, rows: Rows) -> None:
        self.buffers, self.length = [rows.keys, rows.values], rows.keys.shape[2]
        self.bias, self.tokens = rows.bias, rows.tokens


class Site(nn.Module):
    """Takes (B, heads, N, D), and returns (B, N, heads, D). As it stands it is exact, for a layer not chosen."""

    def new_memory(self) -> State:
        return KeyValues()

    def causal(self, groups: Groups, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        def work(memory: KeyValues, *inputs: Tensor) -> Tensor:
            return self.continued(memory, *(x.transpose(1, 2) for x in inputs)).transpose(1, 2)

        if mask is None and len(groups.members) == 1:  # as for most tokens, which each further operator slows
            [(_, _, memory)] = groups.split(None, len(keys), keys.shape[2])
            return self.continued(memory, queries, keys, values).transpose(1, 2)
        inputs = [x.transpose(1, 2) for x in (queries, keys, values)]
        return groups.run(work, inputs, mask, queries.new_zeros(()).expand(inputs[0].shape))

    def across(
        self, groups: Groups[Source], queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, own: bool
    ) -> Tensor:
        """Keys are compressed once. Only their `own` queries may steer that: a decoder's are yet to come."""
        if not groups.seen:
            for rows, columns, source in groups.split(mask, len(keys), keys.shape[2]):
                asking = queries[rows][:, :, columns] if own else None
                source.hold(self.compressed(keys[rows][:, :, columns], values[rows][:, :, columns], asking))
        held = [(rows, Rows(*source.held(), source.bias, source.tokens)) for rows, source in groups if source.length]
        mixed = attend_by_group(queries, held)
        lossy = [row for rows, source in groups.members if source.tokens > source.length for row in rows]
        if lossy:
            chosen = torch.tensor(lossy, device=mixed.device)
            mixed = mixed.index_copy(0, chosen, self.decoded(mixed[chosen]))
        return mixed.transpose(1, 2)

    def continued(self, memory: KeyValues, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return attend_causally(queries, *memory.append(keys, values))

    def compressed(self, keys: Tensor, values: Tensor, queries: Tensor | None) -> Rows:
        return Rows(keys, values, None, keys.shape[2])

    def decoded(self, mixed: Tensor) -> Tensor:
        return mixed


class CompressedSite(Site):
    """A query that fits the budget sees neither Φ nor the decoder, so its answer is the original's."""

    def __init__(self, settings: Compression, heads: int, key_heads: int, width: int, number: int) -> None:
        super().__init__()
        self.layout, build = settings.layout, DECODERS[settings.decoder]
        self.memory_kind = ScoredMemory if settings.prefill == "exact" else Memory
        sizes = Sizes(key_heads, width, settings.budget, settings.learned, seed=1000 * settings.seed + number)
        self.phi = PHIS[settings.phi](sizes)
        self.decoder = build and build(width, settings.decoder_steps, sparsity=0, heads=heads)  # the identity at first

    def new_memory(self) -> State:
        return self.memory_kind(self.layout)

    def continued(self, memory: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        mixed, exact = memory.attend(queries, keys, values, self.phi)
        if self.decoder is None or exact == mixed.shape[2]:
            return mixed
        return torch.cat([mixed[:, :, :exact], self.decoded(mixed[:, :, exact:])], 2)

    def compressed(self, keys: Tensor, values: Tensor, queries: Tensor | None) -> Rows:
        if keys.shape[2] <= self.layout.budget:
            return super().compressed(keys, values, queries)
        moments = Moments().add(queries, keys.shape[1]) if queries is not None and self.phi.reads_queries else None
        return self.phi(None, keys, values, self.layout.budget, moments)

    def decoded(self, mixed: Tensor) -> Tensor:
        return self.decoder(mixed)[0].to(mixed.dtype) if self.decoder else mixed
