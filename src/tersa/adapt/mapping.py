"""What the importers share: from another library's layers and weights to our ViT's."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from tersa.adapt.source import Weights, unsupported
from tersa.models.positions import fitted_rotary
from tersa.models.spec import Architecture

Parts = dict[str, Any]
Call = tuple[tuple[Any, ...], dict[str, Any]]

NORMS = {  # the switches of an architecture, and the layer that each stands for
    "patch_norm": "patch_norm",
    "input_norm": "input_norm",
    "qk_norm": "blocks.0.attention.query_norm",
    "attention_norm": "blocks.0.attention.norm",
    "mlp_norm": "blocks.0.mlp.norm",
}


def renamed(module: nn.Module, renames: Mapping[str, str]) -> Weights:
    """A module's own weights, with each pattern in their names replaced in turn. Leave them unchanged."""
    return {_rename(name, renames): tensor.to("cpu", torch.float32) for name, tensor in module.state_dict().items()}


def renamed_parts(module: nn.Module, renames: Mapping[str, str]) -> Parts:
    """The layers that do something, by our names for them."""
    layers = ((name, part) for name, part in module.named_modules() if not isinstance(part, nn.Identity))
    return {_rename(f"{name}.", renames).removesuffix("."): part for name, part in layers}


def _rename(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def block_switches(parts: Parts) -> dict[str, Any]:
    """The fields of an architecture that show in its layers."""
    for name in "embed", "blocks.0.mlp.down":
        if type(parts.get(name)) not in (nn.Linear, nn.Conv2d):
            raise unsupported(f"A ViT whose {name} is no ordinary layer")
    norm = parts.get("blocks.0.norm1")
    is_rms = "rms" in type(norm).__name__.lower()
    if not (is_rms or isinstance(norm, nn.LayerNorm)):
        raise unsupported(f"A ViT whose blocks start with {type(norm).__name__}")
    return {switch: name in parts for switch, name in NORMS.items()} | {
        "width": parts["blocks.0.mlp.down"].out_features,
        "mlp_width": parts["blocks.0.mlp.down"].in_features,
        "norm": "rms" if is_rms else "layer",
        "norm_eps": getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or torch.finfo().eps,
    }


def head_width(parts: Parts) -> int | None:
    """Returns the number of the head's outputs, if there is a head."""
    if "head" in parts and not isinstance(parts["head"], nn.Linear):
        raise unsupported(f"A ViT whose head is a {type(parts['head']).__name__}, and not one Linear,")
    return parts["head"].out_features if "head" in parts else None


def unpooled(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of the same ViT when it gives its tokens."""
    final_norm = "none" if fields.get("final_norm") in ("none", "after_pooling") else "before_pooling"
    return fields | {"pooling": "tokens", "final_norm": final_norm, "outputs": None}


def unfuse(weights: Weights, fused: str, parts: tuple[str, ...]) -> None:
    """Splits each linear layer named `fused` into equal `parts`."""
    for name in [name for name in weights if f".{fused}." in name]:
        for part, tensor in zip(parts, weights.pop(name).chunk(len(parts)), strict=True):
            weights[name.replace(f".{fused}.", f".{part}.")] = tensor


def fold_layer_scales(weights: Weights) -> None:
    """Multiplies each `<layer>.scale` into the linear layer that it follows."""
    for name in [name for name in weights if name.endswith(".scale")]:
        layer, scale = name.removesuffix(".scale"), weights.pop(name)
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"] * scale[:, None]
        if f"{layer}.bias" in weights:
            weights[f"{layer}.bias"] = weights[f"{layer}.bias"] * scale


def average_two_heads(weights: Weights) -> None:
    """DeiT averages a head on the class token and one on the distillation token: one head on both."""
    if "teacher_head.weight" in weights:
        weights["head.weight"] = torch.cat([weights["head.weight"], weights.pop("teacher_head.weight")], 1) / 2
        weights["head.bias"] = (weights["head.bias"] + weights.pop("teacher_head.bias")) / 2


def add_shared_bias(weights: Weights, arch: Architecture) -> None:
    """BEiT may have one table of relative position bias for all blocks, alone or beside their own."""
    if (shared := weights.pop("shared.relative_bias", None)) is not None:
        for name in (f"blocks.{block}.attention.relative_bias" for block in range(arch.depth)):
            weights[name] = weights.get(name, 0) + shared


def channels_first(weights: Weights, arch: Architecture) -> None:
    """NaFlex embeds a patch whose channels come last."""
    weights["embed.weight"] = weights["embed.weight"].unflatten(1, (-1, arch.channels)).mT.flatten(1)


def observed_places(
    run: Callable[[Tensor], object],
    parts: Parts,
    arch: Architecture,
    rotation: Callable[[Call], tuple[Tensor, Tensor]] | None = None,
) -> Weights:
    """The prefix and the positions, as the model itself adds them to blank patches at this size.

    Each family resamples its positions in its own way, and this needs to know none of them. `rotation` finds the
    cosines and the sines among a block's arguments.
    """
    blank = torch.zeros(1, arch.channels, *arch.image_size)
    embedding = parts["patch_norm" if arch.patch_norm else "embed"]
    first = parts["input_norm" if arch.input_norm else "blocks.0"]
    with embedding.register_forward_hook(lambda _, __, x: torch.zeros_like(x)):
        tokens = first_argument(arguments_of(first, lambda: run(blank)))
    places = {"prefix": tokens[:, : arch.prefix].clone(), "positions": tokens[:, arch.prefix :].clone()}
    if arch.rotary and rotation:
        tables = rotation(arguments_of(parts["blocks.0"], lambda: run(blank)))
        if tables[0].shape != (arch.patches, arch.width // arch.heads):
            raise unsupported("A rotary embedding that differs between heads, or turns only a part of each,")
        pairs = slice(0, None, 2) if arch.rotary == "interleaved" else slice(tables[0].shape[1] // 2)
        places["rotary"] = fitted_rotary(tables[0][:, pairs], tables[1][:, pairs], arch.grid)
    return places


class _Reached(Exception):
    pass


def arguments_of(layer: nn.Module, run: Callable[[], object]) -> Call:
    """Runs a model only as far as this layer."""
    calls: list[Call] = []

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append((args, kwargs))
        raise _Reached

    with layer.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        run()
    if not calls:
        raise unsupported(f"A model that never calls its {type(layer).__name__}")
    return calls[0]


def first_argument(call: Call) -> Tensor:
    """Returns what a call was given first, by position or by name."""
    return next(iter([*call[0], *call[1].values()]))
