"""The attentions of a sequence model. Given a state, each is causal and carries on from it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.models.sequence.parts import Linear, linear, rotated
from tersa.models.sequence.spec import Mixing
from tersa.nn.causal import attend_causally, attend_to_rows
from tersa.nn.csat import DECODERS, PHIS
from tersa.nn.csat.layer import SPARSITY
from tersa.nn.csat.memory import Layout, Memory
from tersa.nn.csat.phi import Moments, Sizes
from tersa.nn.multi_head import attend, attention_weights
from tersa.nn.performer import Performer, Sums
from tersa.nn.reuse import QUERY_KERNEL, VALUE_KERNELS, ReuseAttention
from tersa.nn.state import KeyValues, State


@dataclass(frozen=True)
class Place:
    """What an attention knows of the model around it."""

    width: int
    heads: int
    mixing: Mixing
    layer: int = 0
    length: int | None = None  # that of a classifier; a language model has none, and is causal


class Attention(nn.Module):
    def new_state(self, reserve: int) -> State:
        raise NotImplementedError

    def forward(self, x: Tensor, rope: Tensor, state: Any, keep: int) -> Tensor:
        """(B, N, width) in, and the answers for the last `keep` tokens out."""
        raise NotImplementedError


class Full(Attention):
    def __init__(self, place: Place) -> None:
        super().__init__()
        self.width, self.heads, self.head_width = place.width, place.heads, place.width // place.heads
        self.qkv, self.output = Linear(place.width, 3 * place.width), Linear(place.width, place.width)

    def new_state(self, reserve: int) -> State:
        return KeyValues(reserve)

    def forward(self, x: Tensor, rope: Tensor, state: Any, keep: int) -> Tensor:
        queries, keys, values = self._heads(self.qkv(x))
        return self.joined(self.mix(rotated(queries, rope), rotated(keys, rope), values, state, keep))

    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, state: Any, keep: int) -> Tensor:
        if state is None:
            return attend(queries, keys, values)
        return attend_causally(last(queries, keep), *state.append(keys, values))

    def queries(self, x: Tensor, rope: Tensor) -> Tensor:
        return rotated(self._heads(linear(x, self.qkv.weight[: self.width]))[0], rope)

    def keys_and_values(self, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._heads(linear(x, self.qkv.weight[self.width :]))
        return rotated(keys, rope), values

    def joined(self, mixed: Tensor) -> Tensor:
        return self.output(mixed.transpose(1, 2).flatten(2))

    def _heads(self, projected: Tensor) -> tuple[Tensor, ...]:
        return projected.unflatten(2, (-1, self.heads, self.head_width)).permute(2, 0, 3, 1, 4).unbind()


class Csat(Full):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        count, build = place.mixing.measurements, DECODERS[place.mixing.decoder]
        self.layout = Layout(first=0, rows=count, block=count, recent=count)
        self.phi = PHIS[place.mixing.phi](Sizes(self.heads, self.head_width, count, seed=place.layer))
        self.decoder = build and build(self.head_width, place.mixing.decoder_steps, SPARSITY)

    def new_state(self, reserve: int) -> State:
        return Memory(self.layout)

    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, state: Any, keep: int) -> Tensor:
        if state is None:
            moments = Moments().add(queries, self.heads) if self.phi.reads_queries else None
            rows = self.phi(None, keys, values, self.layout.rows, moments)
            mixed = attend_to_rows(queries, rows.keys, rows.values, rows.bias)
        else:
            mixed = last(state.attend(queries, keys, values, self.phi)[0], keep)
        return self.decoder(mixed)[0] if self.decoder else mixed


class Linformer(Full):
    """Learned mixtures over all positions (arXiv 2006.04768), shared by the heads."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        if place.length is None:
            raise TersaError(
                "Linformer mixes later tokens into every row, so a language model cannot use it. Try csat."
            )
        self.mixtures = nn.Parameter(torch.randn(2, place.mixing.measurements, place.length) * place.length**-0.5)

    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, state: Any, keep: int) -> Tensor:
        return attend(queries, self.mixtures[0] @ keys, self.mixtures[1] @ values)


class Sliding(Full):
    """A token sees the latest `measurements` tokens, itself included."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        if place.length is not None:
            raise TersaError("A sliding window looks only backwards, so it is for language models. Try mha.")
        self.size = place.mixing.measurements

    def new_state(self, reserve: int) -> State:
        return KeyValues(self.size)

    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, state: Any, keep: int) -> Tensor:
        if state.length:
            keys, values = (torch.cat(pair, 2) for pair in zip(state.held(), (keys, values), strict=True))
        state.rewind()
        state.append(keys[:, :, -self.size :], values[:, :, -self.size :])
        places = torch.arange(keys.shape[2], device=keys.device)
        behind = last(places[:, None], keep) - places
        return attend(last(queries, keep), keys, values, (behind >= 0) & (behind < self.size))


class Kernelised(Full):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.performer = Performer(self.head_width, place.mixing.measurements)

    def new_state(self, reserve: int) -> State:
        return Sums()

    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, state: Any, keep: int) -> Tensor:
        return last(self.performer(queries, keys, values, state), keep)


class _Filtered(KeyValues):
    tail: Tensor | None = None  # the last inputs, which the filters still reach


class Reuse(Attention):
    """Its filters and offset biases carry the order, so it has no rotary positions."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.reuse = ReuseAttention(place.width, place.heads, causal=place.length is None)

    def new_state(self, reserve: int) -> State:
        return _Filtered(reserve)

    def forward(self, x: Tensor, rope: Tensor, state: Any, keep: int) -> Tensor:
        if state is None:
            return self.reuse(x)
        reach = x if state.tail is None else torch.cat([state.tail, x], 1)
        state.tail = reach[:, 1 - max(QUERY_KERNEL, *VALUE_KERNELS) :].clone()
        queries, keys, values = (last(part.permute(0, 2, 3, 1), x.shape[1]) for part in self.reuse.project(_map(reach)))
        keys, values = state.append(keys, values)
        if not keep:
            return x[:, :0]
        positions = torch.arange(state.length, device=x.device)
        behind = positions[-keep:, None] - positions
        bias = self.reuse.bias[0, 0][behind.clamp(0, self.reuse.span - 1)].masked_fill(behind < 0, -torch.inf)
        mixed = attention_weights(last(queries, keep), keys, bias) @ values
        return self.reuse.output(_map(mixed[:, 0].relu()))[:, :, 0].mT


def _map(tokens: Tensor) -> Tensor:
    return tokens.unflatten(1, (1, -1)).permute(0, 3, 1, 2)


def last(x: Tensor, count: int) -> Tensor:
    """Returns the last tokens of (..., N, D). The count may be zero."""
    return x[..., x.shape[-2] - count :, :]
