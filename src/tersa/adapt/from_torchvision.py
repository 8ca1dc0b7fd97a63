"""torchvision's VisionTransformer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tersa.adapt.imagenet import default_labels, usual_preprocessing
from tersa.adapt.mapping import block_switches, observed_places, renamed, renamed_parts, unfuse, unpooled
from tersa.adapt.source import Source, Usage, Weights, unsupported
from tersa.models.spec import Architecture, Spec

RENAMES = {
    r"^conv_proj\.": "embed.",
    r"^encoder\.layers\.encoder_layer_": "blocks.",
    r"^encoder\.ln\.": "norm.",
    r"^heads\.(head\.|\d+\.)?": "head.",
    r"\.ln_(\d)\.": r".norm\1.",
    r"\.self_attention\.in_proj_": ".attention.qkv.",
    r"\.self_attention\.out_proj\.": ".attention.out.",
    r"\.mlp\.0\.": ".mlp.up.",
    r"\.mlp\.3\.": ".mlp.down.",
}
ASSUMED = (
    "A torchvision model does not carry its preprocessing, so that of ViT_B_16_Weights.IMAGENET1K_V1 is assumed. For "
    "another, pass preprocess=tersa.Preprocess(...)."
)


def describe(module: Any, usage: Usage) -> Source:
    heads = [part for part in module.heads.modules() if not isinstance(part, nn.Sequential | nn.Identity | nn.Dropout)]
    if not usage.features and [type(head) for head in heads] not in ([], [nn.Linear]):
        raise unsupported("A ViT with more than one layer in its head")
    parts, size = renamed_parts(module, RENAMES), module.image_size
    fields = block_switches(parts) | {
        "image_size": (size, size),
        "patch_size": module.conv_proj.kernel_size,
        "channels": module.conv_proj.in_channels,
        "depth": len(module.encoder.layers),
        "heads": parts["blocks.0"].num_heads,
        "prefix": 1,
    }
    outputs = heads[0].out_features if heads and not usage.features else None
    arch = Architecture(**(unpooled(fields) if usage.features else fields | {"outputs": outputs}))
    preprocess = usage.sized(usage.preprocess or usual_preprocessing(size, arch.channels))
    spec = Spec(architecture=arch, preprocess=preprocess, labels=default_labels(outputs) if outputs else None)

    def weights() -> Weights:
        unfuse(weights := renamed(module, RENAMES), "qkv", ("query", "key", "value"))
        return weights | observed_places(source, parts, arch)

    notes = () if usage.preprocess else (ASSUMED,)
    source = Source(library="torchvision", module=module, spec=spec, weights=weights, parts=parts, notes=notes)
    return replace(source, forward=_tokens) if usage.features else source


def _tokens(module: Any, pixels: Tensor) -> Tensor:
    patches = module.conv_proj(pixels).flatten(2).mT
    return module.encoder(torch.cat([module.class_token.expand(len(pixels), -1, -1), patches], 1))
