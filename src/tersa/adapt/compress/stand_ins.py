"""TrOCR and BLIP compute attention inline, and use no interface. These stand in, with the same weights by name."""

from typing import Any

import torch
from torch import Tensor, nn

from tersa.adapt.compress.interface import Call, Padding, attention
from tersa.adapt.compress.site import Site
from tersa.errors import TersaError

TOLERANCE = 1e-2  # half precision is within it, and any change to the arithmetic is far outside


class StandIn(nn.Module):
    def __init__(self, original: Any, heads: int) -> None:
        super().__init__()
        self.heads, self.layer_idx = heads, getattr(original, "layer_idx", None)
        for name, child in original.named_children():
            self.add_module(name, child)

    def mixed(self, query: Tensor, key: Any, value: Any, source: Tensor, mask: Padding | None, call: Call) -> Tensor:
        """Attends to the source. `key` and `value` project it, unless the cache holds that already."""
        known = call.cross and call.cached and call.cached.seen
        parts = query, *((query, query) if known else (key(source), value(source)))
        queries, keys, values = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        return attention(self, queries, keys, values, mask, tersa_call=call)[0].flatten(2)


class TrOcr(StandIn):
    q_proj: nn.Linear
    k_proj: nn.Linear
    out_proj: nn.Linear

    def forward(
        self,
        hidden_states: Tensor,
        key_value_states: Tensor | None = None,
        cache: object = None,
        attention_mask: Padding | None = None,
        *,
        tersa_call: Call,
        **_: Any,
    ) -> tuple[Tensor, None]:
        source = hidden_states if key_value_states is None else key_value_states
        mixed = self.mixed(self.q_proj(hidden_states), self.k_proj, self.v_proj, source, attention_mask, tersa_call)
        return self.out_proj(mixed), None


class BlipText(StandIn):
    query: nn.Linear

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Padding | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Padding | None = None,
        cache: object = None,
        *,
        tersa_call: Call,
        **_: Any,
    ) -> tuple[Tensor, None]:
        source = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        mask = attention_mask if encoder_hidden_states is None else encoder_attention_mask
        return self.mixed(self.query(hidden_states), self.key, self.value, source, mask, tersa_call), None


class BlipVision(StandIn):
    qkv: nn.Linear
    projection: nn.Linear

    def forward(self, hidden_states: Tensor, *, tersa_call: Call, **_: Any) -> tuple[Tensor, None]:
        query, key, value = self.qkv(hidden_states).chunk(3, 2)
        return self.projection(self.mixed(query, lambda _: key, lambda _: value, query, None, tersa_call)), None


STAND_INS = {"TrOCRAttention": TrOcr, "BlipTextSelfAttention": BlipText, "BlipAttention": BlipVision}


@torch.no_grad()
def stand_in(original: nn.Module, heads: int) -> StandIn:
    """Refused unless it gives the original's answer."""
    ours = STAND_INS[type(original).__name__](original, heads).train(original.training)
    projections = dict(original.named_children())
    query = next(projections[name] for name in ("q_proj", "query", "qkv") if name in projections)
    key = projections.get("k_proj") or projections.get("key") or query
    named = {"hidden_states": probe(query)}
    if not isinstance(ours, BlipVision):
        named["key_value_states" if isinstance(ours, TrOcr) else "encoder_hidden_states"] = probe(key)
    training = original.training
    expected, actual = original.eval()(**named)[0], ours(**named, tersa_call=Call(Site(), True, None))[0]
    original.train(training)
    check_same(expected, actual, original)
    return ours


def check_same(expected: Tensor, actual: Tensor, original: nn.Module) -> None:
    """Refuses a stand-in whose answer is not the original's."""
    if not (actual - expected).float().norm() <= TOLERANCE * expected.float().norm():
        raise TersaError(f"This {type(original).__name__} has a part that Tersa does not know. Upgrade Tersa.")


def probe(projection: Any) -> Tensor:
    """Makes five tokens for this layer."""
    return torch.arange(5 * projection.in_features).sin().view(1, 5, -1).to(projection.weight)
