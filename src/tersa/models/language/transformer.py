"""The plain causal transformer: TLinFormer's baseline, and the frame for the other attentions."""

from typing import Any

import torch
from torch import Tensor, nn

from tersa.models.attentions import checked_mixing, sequence_attention
from tersa.models.language.base import CHUNK, LanguageConfig, LanguageModel
from tersa.models.sequence.attentions import Full, Place
from tersa.models.sequence.layer import Layer
from tersa.nn.state import State

PROMPT_CHUNK = 2 * CHUNK  # the fused kernel is fastest from 768 queries up


class TransformerConfig(LanguageConfig):
    model_type = "tersa_transformer"
    mixing: dict[str, Any] | None = None  # the fields of `Mixing`


class _Past(State):
    def __init__(self, layers: list[State]) -> None:
        self.layers, self.length = layers, 0


class Transformer(LanguageModel):
    config: TransformerConfig

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.mixing = checked_mixing(config.mixing or {})
        places = [self.place(number, self.mixing) for number in range(config.num_hidden_layers)]
        inner = equal_inner(places[0], config.intermediate_size)
        self.layers: Any = nn.ModuleList(
            Layer(sequence_attention(place), config.hidden_size, inner, config.dropout) for place in places
        )
        self.post_init()

    def new_state(self, reserve: int) -> State:
        return _Past([layer.attention.new_state(reserve) for layer in self.layers])

    def numbers_per_token(self) -> int:
        widths = {"full": 2, "reuse": 1.25}.get(self.mixing.attention, 0)
        return int(widths * self.config.hidden_size * len(self.layers))

    def cycle(self) -> int:
        return self.mixing.measurements if self.mixing.attention == "csat" else 1

    def read(self, state: _Past, ids: Tensor, keep: int) -> Tensor:
        first_kept, features = state.length + ids.shape[1] - keep, []
        for chunk in [ids] if self.training else ids.split(PROMPT_CHUNK, 1):
            x, rope = self.embedded(chunk, state.length)
            state.length += chunk.shape[1]
            for layer, past in zip(self.layers[:-1], state.layers, strict=False):
                x = layer(x, rope, past)
            wanted = min(max(state.length - first_kept, 0), chunk.shape[1])
            features.append(self.layers[-1](x, rope, state.layers[-1], wanted))
        return torch.cat(features, 1)


def equal_inner(place: Place, inner: int) -> int:
    """The MLP's width that gives a layer with this attention the parameters of one with full attention."""
    with torch.device("meta"):
        full, own = (sum(w.numel() for w in kind(place).parameters()) for kind in (Full, sequence_attention))
    return max(inner + round((full - own) / (3 * place.width)), 1)
