"""Int8 linear layers, tuned on a few images. An input's range is found on each call or, if static, on those images."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor, nn

from tersa.deploy.graph import Graph
from tersa.models.hooks import watching
from tersa.models.vit import ViT, is_in_block

# CPUs without VNNI add pairs of uint8 × int8 products in 16 bits. With 7-bit weights, 2 × 255 × 63 cannot saturate.
WEIGHT_LIMIT = 63
ORDINARY_CHANNELS = 0.99  # the share of an MLP's hidden channels that set its int8 range
OUTLIER_RATIO = 1.8  # a smaller excess over that range is not worth a pass over the activations
RANGE_QUANTILE = 0.9  # of the images' extremes. A network's few large activations matter, so little is clipped.
SAMPLED_TOKENS = 16  # of each image, on which the mean error of a static range is measured

Range = tuple[np.float32, np.uint8]  # the step and the zero point


@dataclass(frozen=True)
class Int8Linear:
    """y = quantise(x · smoothing) @ (weight · scale) + bias."""

    weight: np.ndarray  # (in, out) int8
    scale: np.ndarray  # (out,)
    bias: np.ndarray  # (out,)
    smoothing: np.ndarray | None  # (in,)
    range: Range | None = None  # of the smoothed input, if that is static


class Int8Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.quantized_inputs: dict[str, list[str]] = {}

    def linear(self, int8: Int8Linear, x: str) -> str:
        op = self.graph.op
        if int8.smoothing is not None:
            x = op("Mul", x, int8.smoothing)
        if int8.range:
            return self.static(int8, int8.range, x)
        if x not in self.quantized_inputs:
            self.quantized_inputs[x] = self.graph.multi_op("DynamicQuantizeLinear", 3, x)
        levels, step, zero = self.quantized_inputs[x]
        # ONNX Runtime fuses this pattern into one kernel.
        product = op("Cast", op("MatMulInteger", levels, int8.weight, zero), to=TensorProto.FLOAT)
        return op("Add", op("Mul", product, op("Mul", step, int8.scale)), int8.bias)

    def static(self, int8: Int8Linear, levels: Range, x: str) -> str:
        """Writes a layer as quantise and dequantise pairs, which a runtime fuses with the product."""
        op = self.graph.op
        if x not in self.quantized_inputs:
            self.quantized_inputs[x] = [op("QuantizeLinear", x, *levels)]
        zeros = np.zeros(len(int8.scale), np.int8)
        if self.graph.weights_by_row:
            weight = op("Transpose", op("DequantizeLinear", int8.weight.T, int8.scale, zeros, axis=0), perm=[1, 0])
        else:
            weight = op("DequantizeLinear", int8.weight, int8.scale, zeros, axis=1)
        return op("Add", op("MatMul", op("DequantizeLinear", *self.quantized_inputs[x], *levels), weight), int8.bias)


@dataclass
class LinearInputs:
    """What a layer's int8 must know of its inputs on the calibration images."""

    smoothing: Tensor | None
    means: list[Tensor] = field(default_factory=list)  # before and after dynamic rounding
    extremes: list[Tensor] = field(default_factory=list)
    samples: list[Tensor] = field(default_factory=list)

    def add(self, x: Tensor) -> None:
        """(images, tokens, channels)"""
        x = x if self.smoothing is None else x * self.smoothing
        self.means.append(torch.stack([x.mean(1), round_activations(x).mean(1)], 1))
        self.extremes.append(torch.stack([-x.amin((1, 2)), x.amax((1, 2))], 1))
        chosen = torch.randperm(x.shape[1], generator=torch.Generator().manual_seed(len(self.samples)))
        self.samples.append(x[:, chosen[:SAMPLED_TOKENS]].flatten(0, 1))

    def quantized(self, weight: Tensor, bias: Tensor, static: bool) -> Int8Linear:
        """The bias takes up the mean error of both roundings."""
        (mean, rounded_mean), levels = torch.cat(self.means).mean(0), None
        if static:
            levels, x = static_range(torch.cat(self.extremes)), torch.cat(self.samples)
            rounded = torch.fake_quantize_per_tensor_affine(x, float(levels[0]), int(levels[1]), 0, 255)
            rounded_mean = mean + (rounded - x).mean(0)
        weight = weight.detach() / (1 if self.smoothing is None else self.smoothing)
        scale = weight.abs().amax(1).clamp_min(1e-12) / WEIGHT_LIMIT
        whole = (weight / scale[:, None]).round()
        return Int8Linear(
            whole.T.to(torch.int8).contiguous().numpy(),
            scale.numpy(),
            (bias.detach() + weight @ mean - scale * (whole @ rounded_mean)).numpy(),
            None if self.smoothing is None else self.smoothing.numpy(),
            levels,
        )


def quantize(vit: ViT, batches: Iterable[Tensor], static: bool = False) -> dict[str, Int8Linear]:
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
    peaks = {name: list[Tensor]() for name in layers if name.endswith(".mlp.down")}
    _observe(vit, peaks, batches, lambda name, x: peaks[name].append(x.abs().amax((0, 1))))
    smoothing = {name: smoothing_for(torch.stack(found).amax(0)) for name, found in peaks.items()}
    inputs = {name: LinearInputs(smoothing.get(name)) for name in layers}
    _observe(vit, inputs, batches, lambda name, x: inputs[name].add(x))
    return {name: inputs[name].quantized(layer.weight, layer.bias, static) for name, layer in layers.items()}


def static_range(extremes: Tensor) -> Range:
    """Chooses the step and the zero point, from how far each image's values go below zero and above."""
    below, above = extremes.quantile(RANGE_QUANTILE, 0).clamp_min(0).tolist()
    step = max((below + above) / 255, 1e-9)
    return np.float32(step), np.uint8(round(below / step))


def round_activations(x: Tensor) -> Tensor:
    """What DynamicQuantizeLinear leaves of each image's (N, D) activations."""
    low, high = x.amin((1, 2), keepdim=True).clamp_max(0), x.amax((1, 2), keepdim=True).clamp_min(0)
    step = ((high - low) / 255).clamp_min(1e-12)
    return (x / step).round_().mul_(step)


def smoothing_for(peaks: Tensor) -> Tensor | None:
    """Returns the factors that scale outlier channels down, if there are any."""
    ordinary = peaks.quantile(ORDINARY_CHANNELS)
    return (ordinary / peaks).clamp_max(1) if peaks.max() > OUTLIER_RATIO * ordinary > 0 else None


@torch.no_grad()
def _observe(vit: ViT, layers: Iterable[str], batches: list[Tensor], record: Callable[[str, Tensor], None]) -> None:
    """Runs the batches, and gives `record` each layer's name and its input."""
    names = {vit.get_submodule(name): name for name in layers}
    with watching(names, lambda layer, inputs, _: record(names[layer], inputs[0])):
        for pixels in batches:
            vit.advance(vit.start(pixels))
