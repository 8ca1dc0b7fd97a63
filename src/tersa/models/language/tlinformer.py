"""TLinFormer (arXiv 2508.20407): a window of new tokens reads a history that is squeezed into a summary."""

from typing import Any

import torch
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.models.language.base import CHUNK, LanguageConfig, LanguageModel
from tersa.models.sequence.attentions import Full, last
from tersa.models.sequence.layer import Layer
from tersa.models.sequence.parts import rotary_embedding
from tersa.models.sequence.spec import Mixing
from tersa.nn.multi_head import attend
from tersa.nn.state import KeyValues, State


class TLinFormerConfig(LanguageConfig):
    model_type = "tersa_tlinformer"
    blocks: int = 2  # each of a compress layer, hidden layers and a restore layer
    window: int = 256
    summary: int = 256


class _Window(KeyValues):
    """One layer's keys for the window's own tokens, and the `context` that those read: history or summary."""

    def __init__(self, window: int, context: int) -> None:
        super().__init__(window)
        self.context = KeyValues(context)


class _Past(State):
    def __init__(self, layers: list[_Window]) -> None:
        self.layers, self.ids = layers, list[Tensor]()
        self.length = self.history = 0  # tokens read, and those of them before the window


class _TwoSoftmaxes(Full):
    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, state: _Window, keep: int) -> Tensor:
        own = super().mix(queries, keys, values, state, keep)
        return own + attend(last(queries, keep), *state.context.held()) if state.context.length else own


class _SharedLayer(Layer[_TwoSoftmaxes]):
    """Called, it runs the window. These two run the history stream on the same weights."""

    def cache_keys_and_values(self, x: Tensor, rope: Tensor, context: KeyValues) -> None:
        context.append(*self.attention.keys_and_values(self.attention_norm(x), rope))

    def cross_attend(self, x: Tensor, rope: Tensor, context: KeyValues) -> Tensor:
        queries = self.attention.queries(self.attention_norm(x), rope)
        return self.finish(x, self.attention.joined(attend(queries, *context.held())))


class TLinFormer(LanguageModel):
    """It has the very weights of a `Transformer` of the same sizes, and equals it within the first window."""

    config: TLinFormerConfig

    def __init__(self, config: TLinFormerConfig) -> None:
        super().__init__(config)
        count, sizes = config.num_hidden_layers, (config.hidden_size, config.intermediate_size, config.dropout)
        if min(config.blocks, config.window, config.summary) < 1 or count % config.blocks or count < 2 * config.blocks:
            raise TersaError("TLinFormer needs a window, a summary, and equal blocks of two layers or more.")
        self.depth = count // config.blocks
        self.layers: Any = nn.ModuleList(
            _SharedLayer(_TwoSoftmaxes(self.place(n, Mixing())), *sizes) for n in range(count)
        )
        self.post_init()

    def new_state(self, reserve: int) -> State:
        window, summary = min(self.config.window, reserve), min(self.config.summary, reserve)
        return _Past([_Window(window, summary if n % self.depth else reserve) for n in range(len(self.layers))])

    def numbers_per_token(self) -> int:
        return 2 * self.config.hidden_size * self.config.blocks

    def cycle(self) -> int:
        return self.config.window

    def read(self, state: _Past, ids: Tensor, keep: int) -> Tensor:
        """A window's features depend on no earlier window's, so those before the first kept token never run."""
        window, start, end = self.config.window, state.length, state.length + ids.shape[1]
        state.ids.append(ids.clone())
        state.length, features = end, []
        for opening in range((end - keep) // window * window, end, window):
            if opening != state.history:
                self._miss(state, opening)
            first, stop = max(opening, start), min(opening + window, end)
            x, rope = self.embedded(ids[:, first - start : stop - start], first)
            for layer, past in zip(self.layers[:-1], state.layers, strict=False):
                x = layer(x, rope, past)
            features.append(self.layers[-1](x, rope, state.layers[-1], stop - max(first, end - keep)))
        return torch.cat(features, 1)

    def _miss(self, state: _Past, length: int) -> None:
        """Opens a new window, with the first `length` tokens as its history."""
        state.ids, state.history = [torch.cat(state.ids, 1)], length
        for past in state.layers:
            past.rewind()
        for compress in range(0, len(self.layers), self.depth):
            summary, restore = self._compress(state, compress), compress + self.depth - 1
            rope = rotary_embedding(length - summary.shape[1], summary, self.head_width)
            summary = self.layers[compress].cross_attend(summary, rope, state.layers[compress].context)
            for number in range(compress + 1, restore + 1):
                layer, context = self.layers[number], state.layers[number].context
                context.rewind()
                layer.cache_keys_and_values(summary, rope, context)
                if number < restore:
                    summary = layer.cross_attend(summary, rope, context)

    def _compress(self, state: _Past, number: int) -> Tensor:
        """Fills a compress layer's keys, and returns the last of its history, which becomes the summary.

        The history is restored a chunk at a time and never held whole, so only these keys grow with it.
        """
        context, size, tail = state.layers[number].context, self.config.summary, list[Tensor]()
        context.rewind(0 if number else max(state.history - size, 0))  # the first block's keys never change
        for start in range(context.length, state.history, CHUNK):
            x, rope = self.embedded(state.ids[0][:, start : min(start + CHUNK, state.history)], start)
            for restore in range(self.depth - 1, number, self.depth):
                x = self.layers[restore].cross_attend(x, rope, state.layers[restore].context)
            self.layers[number].cache_keys_and_values(x, rope, context)
            if context.length > state.history - size:
                tail.append(x)
        return torch.cat(tail, 1)[:, -size:]
