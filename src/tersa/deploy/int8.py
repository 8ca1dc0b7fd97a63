"""Int8 weights for ONNX Runtime's dynamic quantisation, tuned on a few images."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor, nn

from tersa.deploy.graph import Graph
from tersa.models.vit import ViT, is_in_block

# CPUs without VNNI add pairs of uint8 × int8 products in 16 bits. With 7-bit weights, 2 × 255 × 63 cannot saturate.
WEIGHT_LIMIT = 63
ORDINARY_CHANNELS = 0.99  # the share of an MLP's hidden channels that set its int8 range
OUTLIER_RATIO = 1.8  # a smaller excess over that range is not worth a pass over the activations


@dataclass(frozen=True)
class Int8Linear:
    """y = quantise(x · smoothing) @ (weight · scale) + bias."""

    weight: np.ndarray  # (in, out) int8
    scale: np.ndarray  # (out,)
    bias: np.ndarray  # (out,)
    smoothing: np.ndarray | None  # (in,)


class Int8Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.quantized_inputs: dict[str, list[str]] = {}

    def linear(self, int8: Int8Linear, x: str) -> str:
        op = self.graph.op
        if int8.smoothing is not None:
            x = op("Mul", x, int8.smoothing)
        if x not in self.quantized_inputs:
            self.quantized_inputs[x] = self.graph.multi_op("DynamicQuantizeLinear", 3, x)
        levels, step, zero = self.quantized_inputs[x]
        # ONNX Runtime fuses this pattern into one kernel.
        product = op("Cast", op("MatMulInteger", levels, int8.weight, zero), to=TensorProto.FLOAT)
        return op("Add", op("Mul", product, op("Mul", step, int8.scale)), int8.bias)


def quantize(vit: ViT, batches: Iterable[Tensor]) -> dict[str, Int8Linear]:
    """The patch embedding and every linear layer of the blocks, by name. `batches` are as `vit.start` takes them.

    Nearly all of plain int8's error arises after the MLP's activation, where a few channels are ten times the rest
    and take the whole range. As in SmoothQuant (arXiv 2211.10438), those are scaled down and their weights up.
    Bias correction then removes the mean error that is left.
    """
    batches = list(batches)
    layers = {
        name: layer
        for name, layer in vit.named_modules()
        if isinstance(layer, nn.Linear) and (name == "embed" or is_in_block(name))
    }
    hidden = {name: layer for name, layer in layers.items() if name.endswith(".mlp.down")}
    peaks = _observe(vit, hidden, batches, lambda _, x: x.abs().amax(1))
    smoothing = {name: smoothing_for(peak.amax(0)) for name, peak in peaks.items()}

    def means(name: str, x: Tensor) -> Tensor:
        factor = smoothing.get(name)
        x = x if factor is None else x * factor
        return torch.stack([x.mean(1), round_activations(x).mean(1)], 1)

    seen = _observe(vit, layers, batches, means)
    return {
        name: quantized_linear(layer.weight, layer.bias, smoothing.get(name), *seen[name].mean(0))
        for name, layer in layers.items()
    }


def round_activations(x: Tensor) -> Tensor:
    """What DynamicQuantizeLinear leaves of each image's (N, D) activations."""
    low, high = x.amin((1, 2), keepdim=True).clamp_max(0), x.amax((1, 2), keepdim=True).clamp_min(0)
    step = ((high - low) / 255).clamp_min(1e-12)
    return (x / step).round_().mul_(step)


def smoothing_for(peaks: Tensor) -> Tensor | None:
    ordinary = peaks.quantile(ORDINARY_CHANNELS)
    return (ordinary / peaks).clamp_max(1) if peaks.max() > OUTLIER_RATIO * ordinary > 0 else None


def quantized_linear(
    weight: Tensor, bias: Tensor, smoothing: Tensor | None, mean: Tensor, rounded_mean: Tensor
) -> Int8Linear:
    weight = weight.detach() / (1 if smoothing is None else smoothing)
    scale = weight.abs().amax(1).clamp_min(1e-12) / WEIGHT_LIMIT
    levels = (weight / scale[:, None]).round()
    bias = bias.detach() + weight @ mean - scale * (levels @ rounded_mean)
    return Int8Linear(
        levels.T.to(torch.int8).contiguous().numpy(),
        scale.numpy(),
        bias.numpy(),
        None if smoothing is None else smoothing.numpy(),
    )


def _observe(
    vit: ViT, layers: dict[str, nn.Linear], batches: list[Tensor], summarize: Callable[[str, Tensor], Tensor]
) -> dict[str, Tensor]:
    """Per layer, a summary of its input for each image."""
    seen: dict[str, list[Tensor]] = {name: [] for name in layers}
    names = {layer: name for name, layer in layers.items()}

    def record(layer: nn.Linear, inputs: tuple[Tensor]) -> None:
        seen[names[layer]].append(summarize(names[layer], inputs[0]))

    hooks = [layer.register_forward_pre_hook(record) for layer in layers.values()]
    try:
        with torch.no_grad():
            for pixels in batches:
                vit.advance(vit.start(pixels))
    finally:
        for hook in hooks:
            hook.remove()
    return {name: torch.cat(summaries) for name, summaries in seen.items()}
