"""What the importers share: a description of the user's model, and the mapping of its weights."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.models.finite import check_finite
from tersa.models.spec import Spec, TaskName

FAMILIES = {
    "transformers": "ViT, DeiT, DINOv2 (with or without registers), and the vision towers of CLIP and SigLIP",
    "timm": "VisionTransformer",
    "torchvision": "VisionTransformer, as a module in Python",
}
SUPPORTED = "Tersa supports " + "; ".join(f"from {library}, {models}" for library, models in FAMILIES.items())
SUPPORTED += ". Its other jobs also take UniForm and timm's CNNs, but these have no tokens to reduce."
OUTPUT_TOLERANCE = 1e-3  # of an import, relative; rounding gives about 1e-6

PROBLEM_TYPES: dict[str | None, TaskName] = {  # how a config of transformers states what the outputs mean
    "single_label_classification": "classify",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}

Weights = dict[str, Tensor]


def unsupported(what: str) -> TersaError:
    return TersaError(f"{what} is not supported. {SUPPORTED}")


@dataclass(frozen=True)
class Source:
    """Another library's model, and how to rebuild it as ours."""

    library: str
    module: nn.Module
    spec: Spec
    weights: Callable[[], Weights]
    forward: Callable[[nn.Module, Tensor], Tensor] = lambda module, pixels: module(pixels)
    transform: Callable[[Image.Image], Tensor] | None = None  # the model's own preprocessing, to check ours against
    notes: tuple[str, ...] = ()


@contextmanager
def inference(module: nn.Module) -> Iterator[None]:
    """Runs a user's live module without gradients or dropout, and leaves each part in the mode that it had."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for part in training:
            part.training = True


def reproduces(expected: Tensor, actual: Tensor) -> bool:
    """Whether an import gives the original's output."""
    check_finite(expected, "The model's own output")
    return expected.shape == actual.shape and bool((actual - expected).norm() <= OUTPUT_TOLERANCE * expected.norm())


def renamed(module: nn.Module, renames: Mapping[str, str]) -> Weights:
    """Float32 copies of a module's weights, with each pattern in their names replaced in turn."""
    weights = {}
    for name, tensor in module.state_dict().items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor.to("cpu", torch.float32, copy=True)
    return weights


def unfuse(weights: Weights, fused: str, parts: tuple[str, ...]) -> None:
    """Splits each linear layer named `fused` into equal `parts`."""
    for name in [name for name in weights if f".{fused}." in name]:
        for part, tensor in zip(parts, weights.pop(name).chunk(len(parts)), strict=True):
            weights[name.replace(f".{fused}.", f".{part}.")] = tensor.clone()


def fold_layer_scales(weights: Weights) -> None:
    """Multiplies each `<layer>.scale` into the linear layer that it follows."""
    for name in [name for name in weights if name.endswith(".scale")]:
        layer, scale = name.removesuffix(".scale"), weights.pop(name)
        weights[f"{layer}.weight"] *= scale[:, None]
        if f"{layer}.bias" in weights:
            weights[f"{layer}.bias"] *= scale


def place_tokens(weights: Weights, positions: Tensor, placed: list[str], unplaced: list[str]) -> None:
    """Builds the prefix from those of the named tokens that exist. The `placed` ones own the first `positions`."""
    width = positions.shape[-1]
    positions = positions.reshape(-1, width)
    first, rest = (
        torch.cat([torch.zeros(0, width), *(weights.pop(name).reshape(-1, width) for name in names if name in weights)])
        for names in (placed, unplaced)
    )
    weights["prefix"] = torch.cat([first + positions[: len(first)], rest])[None]
    weights["positions"] = positions[None, len(first) :].clone()


def average_two_heads(weights: Weights) -> None:
    """DeiT averages a head on the class token and one on the distillation token: one head on both."""
    if "teacher_head.weight" in weights:
        weights["head.weight"] = torch.cat([weights["head.weight"], weights.pop("teacher_head.weight")], 1) / 2
        weights["head.bias"] = (weights["head.bias"] + weights.pop("teacher_head.bias")) / 2
