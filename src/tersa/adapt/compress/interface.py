"""Our entries in the attention and mask interfaces of transformers, and the hook that tells them where they are."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, EncoderDecoderCache
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from tersa.adapt.compress.site import Site, Source
from tersa.errors import TersaError
from tersa.models.language.cache import STATIC_CACHE, state_layer
from tersa.nn.state import Groups

NAME = "tersa"
CROSS_INPUTS = "encoder_hidden_states", "key_value_states"
ONLY_PADDING = "Compressed attention takes a (batch, tokens) padding mask, not a 4-D mask or packed sequences."


@dataclass(frozen=True)
class Padding:
    """In place of an N × N mask."""

    real: Tensor | None
    causal: bool
    ndim = 4  # for a static cache, `generate` makes the mask itself, and the model asks this before making it again


@dataclass(frozen=True)
class Call:
    site: Site
    cross: bool
    cached: Groups | None


class Hook:
    """Runs before an attention module. The module hands its keyword arguments on to `attention`."""

    def __init__(self, module: nn.Module, site: Site) -> None:
        self.site, self.names = site, list(inspect.signature(module.forward).parameters)

    def __call__(self, module: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        given = dict(zip(self.names, args, strict=False)) | kwargs
        cross, cache = any(given.get(name) is not None for name in CROSS_INPUTS), given.get("cache")
        if isinstance(cache, EncoderDecoderCache):
            cache = cache.cross_attention_cache if cross else cache.self_attention_cache
        new_state = Source if cross else self.site.new_memory
        cached = None if cache is None else state_layer(cache, module.layer_idx, new_state).groups
        return args, kwargs | {"tersa_call": Call(self.site, cross, cached)}


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Padding | None,
    *,
    tersa_call: Call,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Computes one attention of a transformers model, with the site that the hook has passed."""
    mask, site = Padding(None, False) if attention_mask is None else attention_mask, tersa_call.site
    if not isinstance(mask, Padding):
        raise TersaError(ONLY_PADDING)
    if scaling is not None and scaling != query.shape[3] ** -0.5:
        query = query * (scaling * query.shape[3] ** 0.5)
    if mask.causal:
        mixed = site.causal(tersa_call.cached or Groups(site.new_memory), query, key, value, mask.real)
    else:
        groups = (tersa_call.cross and tersa_call.cached) or Groups(Source)
        mixed = site.across(groups, query, key, value, mask.real, own=not tersa_call.cross)
    return mixed.contiguous(), None


def _padding(q_length: int, mask_function: object, attention_mask: Tensor | None = None, **_: Any) -> Padding:
    if isinstance(attention_mask, Padding):
        raise TersaError(STATIC_CACHE)
    if mask_function not in (causal_mask_function, bidirectional_mask_function):
        raise TersaError(ONLY_PADDING)
    causal = mask_function is causal_mask_function
    real = attention_mask[:, -q_length:] if causal and attention_mask is not None else attention_mask
    return Padding(None if real is None or real.all() else real, causal)


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, _padding)
