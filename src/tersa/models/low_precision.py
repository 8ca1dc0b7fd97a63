"""Our models in float16, and a ViT's linear layers in FP8."""

from collections.abc import Mapping
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

from tersa.models.layers import Block
from tersa.models.vit import ViT

FLOAT8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FLOAT8).max
HEADROOM = 2  # over the largest input that was seen. In floating point, it costs no precision.
ALIGNMENT = 16  # the FP8 kernels take only widths that it divides
FLOAT8_CAPABILITY = 8, 9  # from Ada on

Module = TypeVar("Module", bound=nn.Module)


def has_float8(device: torch.device) -> bool:
    """A CPU emulates it."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= FLOAT8_CAPABILITY


def halved(module: Module) -> Module:
    """Puts it in float16, in place, but for the parts that a module lists as `in_float32`."""
    kept = getattr(module, "in_float32", ())
    for name, tensor in chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)):
        if tensor.is_floating_point() and name not in kept:
            tensor.data = tensor.data.half()
    for name, child in module.named_children():
        if name not in kept:
            halved(child)
    return module


class Float8Linear(nn.Module):
    """Its weight and its input each have one fixed scale, so no image changes another's output."""

    weight: Tensor
    bias: Tensor
    weight_scale: Tensor
    input_scale: Tensor

    def __init__(self, linear: nn.Linear, largest_input: float) -> None:
        super().__init__()
        weight = linear.weight.detach().float()
        self.register_buffer("weight_scale", _scale(weight.abs().max()))
        self.register_buffer("input_scale", _scale(weight.new_tensor(HEADROOM * largest_input)))
        self.register_buffer("weight", _rounded(weight, self.weight_scale))
        self.register_buffer("bias", linear.bias.detach())

    def forward(self, x: Tensor) -> Tensor:
        rows, scales = _rounded(x.flatten(0, -2), self.input_scale), (self.input_scale, self.weight_scale)
        products = torch._scaled_mm(rows, self.weight.T, *scales, self.bias, out_dtype=x.dtype, use_fast_accum=True)
        return products.unflatten(0, x.shape[:-1])


def _scale(largest: Tensor) -> Tensor:
    return (largest / LARGEST).clamp_min(1e-12)


def _rounded(x: Tensor, scale: Tensor) -> Tensor:
    """A value beyond the range would become NaN, so it is clipped."""
    return (x.float() / scale).clamp(-LARGEST, LARGEST).to(FLOAT8)


def join_projections(vit: ViT) -> ViT:
    """Gives each block that computes every token one product for its queries, keys and values, in place."""
    for block in vit.blocks:
        if isinstance(block, Block) and not block.queries:
            block.attention.join()
    return vit


def float8_layers(vit: ViT) -> dict[str, nn.Linear]:
    """Those that FP8 can speed up, by name. Under the shortcut, only two of the last block's see every token."""
    return {
        f"blocks.{number}.{name}": layer
        for number, block in enumerate(vit.blocks)
        if isinstance(block, Block)
        for name, layer in block.named_modules()
        if name.startswith(("attention.key", "attention.value") if block.queries else ("attention.", "mlp."))
        if isinstance(layer, nn.Linear) and layer.in_features % ALIGNMENT == layer.out_features % ALIGNMENT == 0
    }


def round_to_float8(vit: ViT, largest_inputs: Mapping[str, float]) -> None:
    """Replaces the layers that are named, in place."""
    for name, layer in float8_layers(vit).items():
        if name in largest_inputs:
            vit.set_submodule(name, Float8Linear(layer, largest_inputs[name]))
