"""A convolution in int8, with its channels equalised."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir import Graph, Value
from torch import Tensor

from tersa.graph.layers import Layer, layers
from tersa.graph.nodes import array, only_reader, options
from tersa.graph.rounding import WEIGHT_LIMIT, as_int8, block_moments, rounded, weight_scales

POSITIONS = 200  # sampled from each image
LARGEST_BIAS = 2**30  # in steps, so that it fits 32 bits beside the sum
QUIETEST = 0.03  # of the loudest channel; equalisation raises no channel by more than one this quiet


@dataclass(frozen=True)
class Int8Conv:
    levels: np.ndarray  # (out, in, height, width) int8
    scale: np.ndarray  # (out,)
    bias: np.ndarray  # (out,) int32, in steps of the scale times the input's step


class ConvInputs:
    """The mean and the second moments of the patches that a convolution reads.

    Within a patch the channels come last, which is the order in which ONNX Runtime pairs the weights.
    """

    def __init__(self, layer: Layer) -> None:
        self.layer, self.options = layer, options(layer.node)
        self.groups, self.count, self.rows = self.options.get("group", 1), 0, 0
        self.total = torch.zeros(self.groups, layer.weight[0].size)
        self.moments = block_moments(self.total) if self.groups == 1 else []

    def add(self, x: Tensor) -> None:
        top, left, bottom, right = self.options.get("pads", [0] * 4)
        kernel, dilations, strides = self.layer.weight.shape[2:], *map(self.options.get, ("dilations", "strides"))
        patches = F.unfold(F.pad(x, (left, right, top, bottom)), kernel, dilations or 1, 0, strides or 1)[0].T
        self.rows, order = len(patches), torch.Generator().manual_seed(self.count)
        patches = patches[torch.randperm(len(patches), generator=order)[:POSITIONS]]
        patches = patches.view(len(patches), self.groups, self.layer.weight.shape[1], -1).mT.flatten(2)
        self.total, self.count = self.total + patches.sum(0), self.count + len(patches)
        for moment, added in zip(self.moments, block_moments(patches[:, 0]), strict=False):
            moment += added

    def quantized(self, input_step: float, static: bool) -> Int8Conv:
        """The bias takes up the weights' mean error."""
        weight, bias = torch.tensor(self.layer.weight).movedim(1, 3), torch.tensor(self.layer.bias)
        rows, paired = weight.flatten(1), not static and self.groups == 1
        depthwise = self.groups == len(rows) and weight.shape[3] == 1  # whose kernels add in 32 bits
        scale = rows.abs().amax(1) / WEIGHT_LIMIT if depthwise and not static else weight_scales(rows, paired)
        scale = torch.maximum(scale, bias.abs() / input_step / LARGEST_BIAS).clamp_min(1e-12)
        exact = rows / scale[:, None]
        levels = rounded(exact, self.moments, paired) if self.moments else exact.round()
        means = (self.total / self.count).repeat_interleave(len(rows) // self.groups, 0)
        steps = (bias / scale + ((exact - levels) * means).sum(1)) / input_step
        return Int8Conv(as_int8(levels.view_as(weight).movedim(3, 1)), scale.numpy(), steps.round().int().numpy())


def chains(graph: Graph) -> Iterator[tuple[Layer, Value]]:
    """Each convolution whose output, through steps that commute with a scale, goes only to others; and that map."""
    own = {
        layer.node: layer
        for layer in layers(graph)
        if layer.is_conv and all(len(weight.uses()) == 1 for weight in filter(None, layer.node.inputs[1:]))
    }
    for layer in own.values():
        end = layer.output
        while step := only_reader(end, ["Relu", "MaxPool"]):
            end = step.outputs[0]
        if end.uses() and own.keys() >= {*end.consumers()} and not end.is_graph_output():
            yield layer, end


def equalizing_gain(peaks: Tensor) -> np.ndarray:
    """Quiet channels go half the way up to the loudest (arXiv 1906.04721)."""
    return (peaks / peaks.max().clamp_min(1e-12)).clamp_min(QUIETEST).rsqrt().numpy()


def equalized(graph: Graph, gains: Mapping[str, np.ndarray]) -> Graph:
    """A copy that computes the same. The named layers' channels go up, and the next layers' weights down."""
    graph = graph.clone()
    for layer, end in chains(graph):
        gain = gains[layer.name]
        for weight in filter(None, layer.node.inputs[1:]):
            weight.const_value = ir.Tensor((array(weight).T * gain).T)
        for following in filter(None, (node.inputs[1] for node in end.consumers())):
            by_group = gain.reshape(-1, array(following).shape[1])
            divisor = by_group.repeat(len(array(following)) // len(by_group), 0)[..., None, None]
            following.const_value = ir.Tensor(array(following) / divisor)
    return graph
