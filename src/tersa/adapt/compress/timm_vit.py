"""The compressed copy of one of timm's ViTs, which stays a timm model."""

from typing import Any

import timm
import torch
from torch import Tensor, nn

from tersa.adapt.compress.model import chosen_layers
from tersa.adapt.compress.site import CompressedSite, Compression, Site, Source
from tersa.adapt.compress.stand_ins import check_same, probe
from tersa.adapt.source import sharing_weights
from tersa.errors import TersaError
from tersa.nn.state import Groups
from tersa.nn.timm_protocol import real_keys


class TimmAttention(nn.Module):
    """Stands in for `timm.layers.Attention`, with the same weights by name."""

    def __init__(self, original: Any, site: Site) -> None:
        super().__init__()
        self.num_heads, self.site = original.num_heads, site
        self.qkv, self.q_norm, self.k_norm = original.qkv, original.q_norm, original.k_norm
        self.norm, self.proj, self.proj_drop = original.norm, original.proj, original.proj_drop
        self.train(original.training)

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        real = real_keys(None, attn_mask, is_causal, causal=False)
        queries, keys, values = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = self.site.across(Groups(Source), self.q_norm(queries), self.k_norm(keys), values, real, own=True)
        return self.proj_drop(self.proj(self.norm(mixed.flatten(2))))


def compress_timm(model: nn.Module, settings: Compression) -> nn.Module:
    """The copy shares the original's weights, and leaves the original as it was."""
    copied = sharing_weights(model, frozen=False)
    attentions = {name: part for name, part in copied.named_modules() if type(part) is timm.layers.Attention}
    if not attentions:
        raise TersaError(f"This {type(model).__name__} has none of timm's plain attention left to compress.")
    if settings.prefill == "exact":
        raise TersaError("An exact prefill is for a language model's prompt, and a ViT has none. Leave prefill out.")
    chosen = chosen_layers(list(attentions), settings.layers)
    for number, (name, original) in enumerate(attentions.items()):
        if name in chosen:
            _check(original)
            site = CompressedSite(settings, original.num_heads, original.num_heads, original.head_dim, number)
            copied.set_submodule(name, TimmAttention(original, site.to(original.qkv.weight)))
    return copied


@torch.no_grad()
def _check(original: Any) -> None:
    x, training = probe(original.qkv), original.training
    check_same(original.eval()(x), TimmAttention(original, Site())(x), original)
    original.train(training)
