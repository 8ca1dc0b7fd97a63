"""Int8 for a traced graph: static for convolutions and, where the runtime has it, dynamic for linear layers.

It is calibrated once. The search can then write the graph with any of its layers in int8, in a fraction of a second.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor

from tersa.deploy.computation import Computation
from tersa.deploy.conv_int8 import ConvInputs, Int8Conv, attributes, quantized_conv
from tersa.deploy.folder import INPUT
from tersa.deploy.graph import Graph
from tersa.deploy.int8 import Int8Linear, Int8Writer, LinearInputs, Range, smoothing_for, static_range
from tersa.deploy.session import Session
from tersa.deploy.traced import FLOAT_PRODUCTS, Copier, Traced
from tersa.models.spec import output_name
from tersa.models.traced_spec import TracedSpec

CLIPS = "Relu", "Clip"  # a quantiser's own range does their work
FOLLOWERS = "Add", "Concat", "MaxPool"  # they stay in int8 if their inputs are
QUIETEST = 0.03  # of the loudest channel; equalisation raises no channel by more than one this quiet
FEWEST_WEIGHTS = 256

Images = Callable[[], Iterable[np.ndarray]]  # batches of one


class Layer(NamedTuple):
    node: onnx.NodeProto
    output: str  # with its bias added
    bias: str | None

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"


@dataclass(frozen=True)
class Calibrated:
    traced: Traced  # the same function, with its channels equalised
    weights: list[Int8Conv | Int8Linear]  # in the order of `layers`
    ranges: dict[str, Range]  # of each map


def layers(traced: Traced) -> list[Layer]:
    """Lists the layers worth quantising. The head is left out: it costs little, and nothing averages out its errors."""
    products = [node for node in traced.nodes if node.op_type in FLOAT_PRODUCTS and node.output[0] in traced.floats]
    weighted = [node for node in products if traced.macs(node) and node.input[1] in traced.constants]
    return [layer for node in weighted[:-1] if (layer := _layer(traced, node))]


def _layer(traced: Traced, node: onnx.NodeProto) -> Layer | None:
    weight, output, bias = traced.constants[node.input[1]], node.output[0], next(iter(node.input[2:]), None) or None
    options, shape = attributes(node), traced.shapes[output]
    if bias and (bias not in traced.constants or traced.shapes[bias] != (shape[1],)):
        return None
    if node.op_type == "Conv":  # one of a single position, as in squeeze-and-excitation, has nothing to gain
        plain = weight.ndim == 4 and options.get("auto_pad", b"NOTSET") == b"NOTSET"
        return Layer(node, output, bias) if plain and shape[2] * shape[3] > 1 else None
    scaled = options.get("transA", 0) or (options.get("alpha", 1), options.get("beta", 1)) != (1, 1)
    if weight.ndim != 2 or weight.size < FEWEST_WEIGHTS or scaled:
        return None
    if not bias and (add := traced.only_reader(output, ["Add"])):
        other = add.input[1] if add.input[0] == output else add.input[0]
        if other in traced.constants and traced.shapes[other] == shape[-1:]:
            return Layer(node, add.output[0], other)
    return Layer(node, output, bias)


def calibrate(traced: Traced, images: Images, threads: int | None, static: bool = False) -> Calibrated:
    """Quantises every layer on these images. With `static`, the linear layers too get their ranges now."""
    every = layers(traced)
    linear = [layer for layer in every if not layer.is_conv]
    narrowing = {one.node.input[0] for one in linear if np.less(*_matrix(traced, one.node).shape)}
    chains = dict(_chains(traced, every))
    peaks = dict[str, Tensor]()
    for seen in _activations(traced, {*narrowing, *(chain[-1] for chain in chains.values())}, images, threads):
        for name, x in seen.items():
            peak = x.abs().flatten(0, -2).amax(0) if name in narrowing else x.abs().amax((0, 2, 3))
            peaks[name] = torch.maximum(peak, peaks.get(name, peak))
    traced = _equalized(traced, chains, every, peaks)
    smoothing = {name: smoothing_for(peaks[name]) for name in narrowing}

    maps = [name for name in sorted(traced.floats - traced.constants.keys()) if len(traced.shapes[name]) == 4]
    extremes = {name: list[Tensor]() for name in maps if len(linear) < len(every) and _may_be_int8(traced, name)}
    patches = {
        layer.output: ConvInputs(layer.node, traced.shapes[layer.node.input[1]]) for layer in every if layer.is_conv
    }
    inputs = {layer.node.input[0]: LinearInputs(smoothing.get(layer.node.input[0])) for layer in linear}
    for seen in _activations(traced, {*extremes, *inputs}, images, threads):
        for name, found in extremes.items():
            found.append(torch.stack([-seen[name].min(), seen[name].max()]))
        for patch in patches.values():
            patch.add(seen[patch.name])
        for name, rows in inputs.items():
            rows.add(seen[name].reshape(1, -1, seen[name].shape[-1]))
    ranges = {name: static_range(torch.stack(found)) for name, found in extremes.items()}

    def quantized(layer: Layer) -> Int8Conv | Int8Linear:
        x = layer.node.input[0]
        weight = torch.tensor(traced.constants[layer.node.input[1]]) if layer.is_conv else _matrix(traced, layer.node)
        bias = torch.tensor(traced.constants[layer.bias]) if layer.bias else torch.zeros(len(weight))
        if layer.is_conv:
            return quantized_conv(weight, bias, patches.pop(layer.output), float(ranges[x][0]))
        return inputs[x].quantized(weight, bias, static)

    return Calibrated(traced, list(map(quantized, every)), ranges)


def _matrix(traced: Traced, node: onnx.NodeProto) -> Tensor:
    """(out, in)"""
    weight = torch.tensor(traced.constants[node.input[1]])
    return weight if attributes(node).get("transB") else weight.T


def _may_be_int8(traced: Traced, name: str) -> bool:
    feeds_conv = any(node.op_type == "Conv" for node in traced.readers.get(name, []))
    return feeds_conv or traced.writers.get(name) in ("Conv", *CLIPS, *FOLLOWERS)


def _activations(
    traced: Traced, names: Collection[str], images: Images, threads: int | None
) -> Iterator[dict[str, Tensor]]:
    if not names:
        return
    graph = Graph(traced.opset)
    copier = Copier(graph, traced)
    output = copier.write(INPUT)
    graph.model.graph.output.extend(
        onnx.ValueInfoProto(name=graph.op("Identity", copier.value(name))) for name in names
    )
    session = Session(
        graph.finish(traced.shapes[traced.input][1:], output, "output", traced.shapes[traced.output][1:]), threads
    )
    for pixels in images():
        yield dict(zip(names, map(torch.from_numpy, session.outputs(pixels)[1:]), strict=True))


def _chains(traced: Traced, every: list[Layer]) -> Iterator[tuple[int, list[str]]]:
    """By a convolution's number: its output, as far as steps that commute with a scale lead it to convolutions."""
    own = {
        layer.output
        for layer in every
        if layer.is_conv and all(len(traced.readers[name]) == 1 for name in layer.node.input[1:] if name)
    }
    for index, layer in enumerate(every):
        chain = [layer.output]
        while step := traced.only_reader(chain[-1], ["Relu", "MaxPool"]):
            chain.append(step.output[0])
        readers = traced.readers.get(chain[-1], [])
        only_convs_read = readers and all(node.output[0] in own for node in readers)
        if layer.output in own and only_convs_read and chain[-1] != traced.output:
            yield index, chain


def _equalized(traced: Traced, chains: dict[int, list[str]], every: list[Layer], peaks: dict[str, Tensor]) -> Traced:
    """Quiet channels go half the way up to the loudest, and the next layer's weights down (arXiv 1906.04721)."""
    constants = dict(traced.constants)
    for index, chain in chains.items():
        peak = peaks[chain[-1]]
        gain = (peak / peak.max().clamp_min(1e-12)).clamp_min(QUIETEST).rsqrt().numpy()
        for name in filter(None, every[index].node.input[1:]):
            constants[name] = (constants[name].T * gain).T
        for node in traced.readers[chain[-1]]:
            weight = constants[node.input[1]]
            by_group = gain.reshape(-1, weight.shape[1])
            constants[node.input[1]] = weight / by_group.repeat(len(weight) // len(by_group), 0)[..., None, None]
    return replace(traced, constants=constants)


class Int8Copier(Copier):
    """Static int8 is written as pairs of QuantizeLinear and DequantizeLinear, which a runtime fuses with each layer."""

    def __init__(self, graph: Graph, calibrated: Calibrated, chosen: Collection[int]) -> None:
        super().__init__(graph, calibrated.traced)
        every = enumerate(zip(layers(self.traced), calibrated.weights, strict=True))
        self.chosen = {layer.node.output[0]: (layer, weights) for index, (layer, weights) in every if index in chosen}
        self.ranges, self.linears = dict(calibrated.ranges), Int8Writer(graph)
        self.levels: dict[str, str] = {}  # of each map that has been quantised
        self.in_int8: set[str] = set()  # the maps that an int8 operator gave

    def node(self, node: onnx.NodeProto) -> None:
        op, output = self.graph.op, node.output[0]
        layer, weights = self.chosen.get(output, (None, None))
        if output in self.values:  # a bias that its layer has added
            return
        if layer and isinstance(weights, Int8Linear):
            self.values[output] = self.values[layer.output] = self.linears.linear(weights, self.value(node.input[0]))
            return
        follows = output in self.ranges and {*node.input[: 1 if node.op_type in CLIPS else None]} <= self.in_int8
        if isinstance(weights, Int8Conv):
            weight = op(
                "DequantizeLinear", weights.weight, weights.scale, np.zeros(len(weights.scale), np.int8), axis=0
            )
            bias = op("DequantizeLinear", weights.bias, weights.scale * self.ranges[node.input[0]][0], axis=0)
            self.copy(node, self.rounded(node.input[0]), weight, bias)
        elif follows and node.op_type in FOLLOWERS:
            if node.op_type == "MaxPool":
                self.ranges[output] = self.ranges[node.input[0]]
            self.copy(node, *map(self.rounded, node.input))
        else:
            super().node(node)
            if not (follows and node.op_type in CLIPS):
                return
        self.in_int8.add(output)
        if not self.traced.only_reader(output, CLIPS):
            self.values[output] = self.rounded(output)

    def rounded(self, name: str) -> str:
        if name not in self.levels:
            self.levels[name] = self.graph.op("QuantizeLinear", self.value(name), *self.ranges[name])
        return self.graph.op("DequantizeLinear", self.levels[name], *self.ranges[name])


def traced_computation(spec: TracedSpec, model: Traced | Calibrated, int8: Collection[int] = ()) -> Computation:
    """States what a traced model computes. `int8` holds the numbers of a calibrated model's layers."""

    def write(graph: Graph, pixels: str) -> str:
        copier = Copier(graph, model) if isinstance(model, Traced) else Int8Copier(graph, model, int8)
        return copier.write(pixels)

    traced = model if isinstance(model, Traced) else model.traced
    takes, gives = (traced.shapes[name][1:] for name in (traced.input, traced.output))
    return Computation(write, takes, output_name(spec), gives, opset=traced.opset)
