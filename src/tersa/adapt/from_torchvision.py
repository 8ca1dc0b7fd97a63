"""torchvision's classifiers and segmenters: how each prepares its input, and how its VisionTransformer is imported."""

from dataclasses import replace
from functools import cache
from typing import Any, get_type_hints

import torch
from torch import Tensor, nn
from torchvision import models

from tersa.adapt.from_timm import input_channels
from tersa.adapt.imagenet import default_labels, usual_preprocessing
from tersa.adapt.mapping import block_switches, observed_places, renamed, renamed_parts, unfuse, unpooled
from tersa.adapt.source import STATE_IT, UNSTATED, Source, Weights, unsupported
from tersa.adapt.usage import Usage
from tersa.models.checked import checked
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Architecture, Spec

SEGMENTER = models.segmentation.FCN_ResNet50_Weights.DEFAULT  # they all share its classes and preprocessing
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


def architectures_of(module: nn.Module) -> list[str]:
    """The names under which torchvision builds a classifier of this class."""
    return [name for name, kind in _classes().items() if isinstance(module, kind)]


@cache
def _classes() -> dict[str, type]:
    return {name: get_type_hints(models.get_model_builder(name))["return"] for name in models.list_models(models)}


def own_preprocessing(module: Any, usage: Usage) -> tuple[Preprocess, None, tuple[str, ...]]:
    """A module does not carry it, but its architecture's first published weights do."""
    channels = input_channels(module)
    if stated := usage.preprocess or getattr(module, "stated_preprocess", None):
        return usage.applied(stated if usage.preprocess else stated.with_channels(channels)), None, ()
    body = [weight for part in [*module.children()][:-1] for weight in part.parameters()]
    width, side = next(len(x) for x in reversed(body) if x.ndim == 1), getattr(module, "image_size", None)
    with_imagenet_head = sum(weight.numel() for weight in body) + 1000 * (width + 1)
    published = [list(models.get_model_weights(name)) for name in architectures_of(module)]
    own = min(published, key=lambda every: min(abs(one.meta["num_params"] - with_imagenet_head) for one in every))
    weights = next((one for one in own if one.transforms().crop_size == [side]), own[0])
    preset = weights.transforms()
    preprocess = preprocessing(preset.resize_size[0], preset.crop_size[0], preset.interpolation.value)
    preprocess = preprocess.with_statistics(preset.mean, preset.std).with_channels(channels)
    note = f"A torchvision model {UNSTATED}, so that of {weights} is assumed. {STATE_IT}"
    return usage.applied(preprocess.at_size(side) if side else preprocess), None, (note,)


def is_segmenter(module: nn.Module) -> bool:
    """Whether it is one of torchvision's semantic segmenters."""
    return isinstance(module, models.segmentation.DeepLabV3 | models.segmentation.FCN | models.segmentation.LRASPP)


def segment_labels(classes: int) -> tuple[str, ...] | None:
    """Returns Pascal VOC's classes, which all of its published segmenters have, if their number fits."""
    names = SEGMENTER.meta["categories"]
    return tuple(names) if len(names) == classes else None


def segmenter_preprocessing(module: Any, usage: Usage) -> tuple[Preprocess, None, tuple[str, ...]]:
    """Returns the preprocessing that is assumed for a segmenter, and a note that says so."""
    side = usage.image_size or SEGMENTER.transforms().resize_size[0]
    note = (
        f"A torchvision segmenter {UNSTATED}, so each whole picture is resized to {side}×{side}, with ImageNet's mean."
    )
    return usage.applied(usual_preprocessing(side, input_channels(module)).uncropped()), None, (f"{note} {STATE_IT}",)


def preprocessing(resize: int, crop: int, interpolation: str) -> Preprocess:
    """Returns ImageNet's usual preprocessing, with these sizes and this filter."""
    return checked(
        Preprocess, usual_preprocessing(crop).model_dump() | {"resize": resize, "interpolation": interpolation}
    )


def describe(module: Any, usage: Usage) -> Source:
    """Says how to rebuild torchvision's VisionTransformer as our ViT."""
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
    preprocess, _, notes = own_preprocessing(module, usage)
    spec = Spec(architecture=arch, preprocess=preprocess, labels=default_labels(outputs) if outputs else None)

    def weights() -> Weights:
        weights = renamed(module, RENAMES)
        unfuse(weights, "qkv", ("query", "key", "value"))
        return weights | observed_places(source, parts, arch)

    source = Source(library="torchvision", module=module, spec=spec, weights=weights, parts=parts, notes=notes)
    return replace(source, forward=_tokens) if usage.features else source


def _tokens(module: Any, pixels: Tensor) -> Tensor:
    patches = module.conv_proj(pixels).flatten(2).mT
    return module.encoder(torch.cat([module.class_token.expand(len(pixels), -1, -1), patches], 1))
