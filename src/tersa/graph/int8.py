"""The one quantiser. It rewrites any of a graph's layers in int8, in the patterns that a runtime fuses."""

from collections.abc import Collection, Sequence

import numpy as np
from onnx_ir import DataType, Graph, Node, Shape, Value

from tersa.graph.calibration import CLIPS, FOLLOWERS, Calibration
from tersa.graph.conv_int8 import Int8Conv, equalized
from tersa.graph.layers import Layer, layers, norm_before
from tersa.graph.linear_int8 import Inputs, Int8Linear
from tersa.graph.nodes import array, image_shape, only_reader, operand, options
from tersa.graph.writer import Writer, replace_value


def quantized(graph: Graph, calibration: Calibration, chosen: Collection[str], rounding: Inputs = "by image") -> Graph:
    """A copy with the layers of these names in int8."""
    graph = equalized(graph, calibration.gains)
    every = [layer for layer in layers(graph) if layer.name in chosen]
    _quantize_maps(graph, calibration, {layer.node: calibration.convs[layer.name] for layer in every if layer.is_conv})
    inputs: dict[tuple[Value, bytes], _Input] = {}
    for layer in (layer for layer in every if not layer.is_conv):
        int8 = calibration.linears[layer.name]
        if (key := (layer.input, int8.smoothing.tobytes() + int8.shift.tobytes())) not in inputs:
            inputs[key] = _Input(layer, int8, rounding)
        replace_value(layer.output, inputs[key].product(Writer.before(layer.node), int8))
        graph.remove({layer.node, *filter(None, [layer.output.producer()])}, safe=True)
    # With one scale for each call, an answer would depend on its batch.
    if any(not len(one.static) for one in inputs.values()):
        graph.inputs[0].shape = Shape([1, *image_shape(graph)])
    return graph


class _Input:
    """A value in int8, for all of the linear layers that read it."""

    def __init__(self, layer: Layer, int8: Int8Linear, rounding: Inputs) -> None:
        writer, self.static, self.peaks, self.rest = Writer.before(layer.node), int8.static, None, None
        x = _transformed(writer, layer.input, int8)
        if rounding == "by token" and len(int8.floor):
            self.peaks = writer.op("Max", writer.op("ReduceMax", x, [-1]), int8.floor)
            x = writer.op("Div", x, self.peaks)
        if len(self.static):
            self.levels: Sequence[Value] = [writer.op("QuantizeLinear", x, *_step_and_zero(self.static))]
            return
        self.levels = writer.multi_op("DynamicQuantizeLinear", 3, x)
        if rounding == "twice":
            rest = writer.op("Sub", x, writer.op("DequantizeLinear", *self.levels))
            self.rest = writer.multi_op("DynamicQuantizeLinear", 3, rest)

    def product(self, writer: Writer, int8: Int8Linear) -> Value:
        op = writer.op
        if len(self.static):
            weight = op("DequantizeLinear", int8.levels, int8.scale, np.zeros(len(int8.scale), np.int8), axis=1)
            x = op("DequantizeLinear", *self.levels, *_step_and_zero(self.static))
            return op("Add", op("MatMul", x, weight), int8.bias)
        product = _integer_product(writer, int8, *self.levels)
        if self.rest:
            return op("Add", op("Add", product, int8.fine_bias), _integer_product(writer, int8, *self.rest))
        if self.peaks:
            return op("Add", op("Mul", product, self.peaks), int8.token_bias)
        return op("Add", product, int8.bias)


def _integer_product(writer: Writer, int8: Int8Linear, levels: Value, step: Value, zero: Value) -> Value:
    product = writer.op("Cast", writer.op("MatMulInteger", levels, int8.levels, zero), to=DataType.FLOAT)
    return writer.op("Mul", product, writer.op("Mul", step, int8.scale))


def _transformed(writer: Writer, x: Value, int8: Int8Linear) -> Value:
    """x · smoothing + shift. A normalisation before it does that for nothing."""
    if norm := norm_before(x):
        gain, *bias = (array(weight) * int8.smoothing for weight in filter(None, norm.inputs[1:]))
        if norm.op_type == "LayerNormalization":
            return writer.op(norm.op_type, norm.inputs[0], gain, sum(bias, int8.shift), **options(norm))
        x = writer.op(norm.op_type, norm.inputs[0], gain, **options(norm))
    elif (int8.smoothing != 1).any():
        x = writer.op("Mul", x, int8.smoothing)
    return writer.op("Add", x, int8.shift) if int8.shift.any() else x


def _quantize_maps(graph: Graph, calibration: Calibration, convs: dict[Node, Int8Conv]) -> None:
    """Writes pairs of QuantizeLinear and DequantizeLinear around each convolution, and around what can follow it."""

    def rounded(x: Value, reader: Node) -> Value:
        op = Writer.before(reader).op
        if x not in levels:
            levels[x] = op("QuantizeLinear", x, *_step_and_zero(ranges[x.name]))
        return op("DequantizeLinear", levels[x], *_step_and_zero(ranges[x.name]))

    ranges = dict[str | None, np.ndarray](calibration.ranges.items())
    levels, in_int8 = dict[Value, Value](), set[Value | None]()
    for node in list(graph) if convs else ():
        output, maps = node.outputs[0], node.inputs[: 1 if node.op_type in ("Conv", *CLIPS) else None]
        follows = node.op_type in (*CLIPS, *FOLLOWERS) and output.name in ranges and in_int8.issuperset(maps)
        if node in convs:
            _round_weights(node, convs[node], ranges[operand(node, 0).name][0])
        elif follows and node.op_type == "MaxPool":
            ranges[output.name] = ranges[operand(node, 0).name]
        for place, x in enumerate(node.inputs):
            clipped = follows and x is not None and only_reader(x, CLIPS) and x not in levels
            if x is not None and not clipped and (x in in_int8 or (node in convs and not place)):
                node.replace_input_with(place, rounded(x, node))
        if node in convs or follows:
            in_int8.add(output)


def _round_weights(conv: Node, int8: Int8Conv, input_step: np.float32) -> None:
    op, zeros = Writer.before(conv).op, np.zeros(len(int8.scale), np.int8)
    conv.resize_inputs(3)
    conv.replace_input_with(1, op("DequantizeLinear", int8.levels, int8.scale, zeros, axis=0))
    conv.replace_input_with(2, op("DequantizeLinear", int8.bias, int8.scale * input_step, axis=0))


def _step_and_zero(fixed: np.ndarray) -> tuple[np.float32, np.uint8]:
    return np.float32(fixed[0]), np.uint8(fixed[1])
