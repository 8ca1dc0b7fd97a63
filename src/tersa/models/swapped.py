"""A ViT with another attention in its blocks, from the weights of one that exists."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.models.attentions import NO_ATTENTION, saved_name
from tersa.models.checked import checked
from tersa.models.sequence.spec import Mixing
from tersa.models.spec import Architecture
from tersa.options import refuse_options

OWN_ATTENTION = "mha"
# What other layers call the projections of multi-head attention.
SEPARATE = {
    "query": ("query", "q", "q_proj", "to_q"),
    "key": ("key", "k", "k_proj", "to_k"),
    "value": ("value", "v", "v_proj", "to_v"),
    "out": ("out", "output", "proj", "out_proj", "o_proj", "to_out"),
}
FUSED = "qkv.", "to_qkv.", "in_proj_"


def with_attention(arch: Architecture, options: Mapping[str, Any]) -> Architecture:
    """Returns the architecture with these fields of `Mixing`. With no attention, it pools the mean of the patches."""
    name = options.get("attention", arch.mixing.attention if arch.mixing else OWN_ATTENTION)
    if name not in (OWN_ATTENTION, NO_ATTENTION):
        saved_name(name, "vit")
    if name != "csat":
        refuse_options("the attention is not csat", **{key: options[key] for key in options.keys() - {"attention"}})
    if name == OWN_ATTENTION:
        return arch.model_copy(update={"mixing": None})
    earlier = arch.mixing.model_dump() if arch.mixing and arch.mixing.attention == name else {}
    mixing = checked(Mixing, earlier | dict(options))
    of_own_attention = {"rotary": None, "relative_bias": False, "qk_norm": False, "attention_norm": False}
    blind = mixing.attention == NO_ATTENTION and arch.pools and arch.tokens_read
    changes = {"mixing": mixing, "head_widths": (), "any_size": None} | of_own_attention
    return arch.model_copy(update=changes | ({"pooling": "mean"} if blind else {}))


def check_unreduced(arch: Architecture) -> None:
    """Refuses token reduction beside another attention."""
    if arch.mixing:
        raise TersaError(
            f"Token reduction and CLCA need the ViT's own attention, and this one has {arch.mixing.attention!r}. "
            "Choose one or the other."
        )


def weights_note(model: nn.Module, fresh: set[str]) -> str:
    """Says which of the weights start afresh. Every block has the same ones."""
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    new = [name for name in sizes if name in fresh]
    layers = dict.fromkeys(re.sub(r"^blocks\.\d+\.(attention\.\w+).*|\.\w+$", r"\1", name) for name in new)
    share = 1 - sum(sizes[name] for name in new) / sum(sizes.values())
    named = f"These are new: {', '.join(layers)}." if layers else "None is new."
    return f"{share:.0%} of the parameters keep their pretrained values. {named}"


def under_other_names(weights: dict[str, Tensor], depth: int) -> dict[str, Tensor]:
    """Returns the blocks' pretrained projections, under each name that another layer may have for them."""
    offered = dict[str, Tensor]()
    for block in range(depth):
        layer = f"blocks.{block}.attention."
        for kind in "weight", "bias":
            own = {part: weights[f"{layer}{part}.{kind}"] for part in SEPARATE}
            offered |= {f"{layer}{name}.{kind}": own[part] for part, names in SEPARATE.items() for name in names}
            fused = torch.cat([own["query"], own["key"], own["value"]])
            offered |= {f"{layer}{name}{kind}": fused for name in FUSED}
    return offered
