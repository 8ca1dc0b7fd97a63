"""The rewrites that every user's graph gets, so that the quantiser meets each layer in one form."""

import numpy as np
import onnx_ir as ir
from onnx_ir import Graph, Node

from tersa.graph.nodes import array, is_constant, only_reader, options, static_shape
from tersa.graph.writer import Writer, replace_value


def canonical(graph: Graph) -> Graph:
    """Changes the graph in place, and returns it."""
    for node in list(graph):
        if (node.domain, node.op_type) in (("com.microsoft", "FusedConv"), ("com.microsoft", "FusedGemm")):
            _unfuse(node)
    for node in graph:
        if node.op_type == "ReduceMean":
            _as_pooling(node)
        elif node.op_type == "Conv":
            _state_pads(node)
            while _absorbs_next(node):
                pass
    return graph


def _as_pooling(node: Node) -> None:
    """A mean over a whole map becomes a pooling, which ONNX Runtime does in its convolutions' own layout."""
    has_axes = len(node.inputs) == 2 and is_constant(node.inputs[1])
    of_map = has_axes and len(static_shape(node.inputs[0])) == 4 and {*array(node.inputs[1]) % 4} == {2, 3}
    if of_map and options(node).get("keepdims", 1):
        node.op_type = "GlobalAveragePool"
        node.resize_inputs(1)
        node.attributes.clear()


def _state_pads(conv: Node) -> None:
    """Works out what `auto_pad` comes to at this size."""
    settings, sides, kernel = options(conv), static_shape(conv.inputs[0])[2:], static_shape(conv.inputs[1])[2:]
    if (mode := settings.get("auto_pad", "NOTSET")) == "NOTSET" or not (sides and kernel):
        return
    strides, dilations = (np.array(settings.get(name, 1)) for name in ("strides", "dilations"))
    covered = (np.ceil(sides / strides) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
    total = (covered - sides).clip(0).astype(int) * (mode != "VALID")
    before = (total + (mode == "SAME_LOWER")) // 2
    conv.attributes.pop("auto_pad")
    conv.attributes["pads"] = ir.AttrInt64s("pads", [*before.tolist(), *(total - before).tolist()])


def _absorbs_next(conv: Node) -> bool:
    """Folds in a scale or a shift for each channel, as a frozen BatchNorm leaves them. Returns whether it did."""
    [output], weights = conv.outputs, list(filter(None, conv.inputs[1:]))
    if not ((step := only_reader(output, ["Mul", "Add"])) and all(map(is_constant, weights))):
        return False
    other, (weight, *bias) = step.inputs[step.inputs[0] is output], map(array, weights)
    if not is_constant(other) or weight.ndim != 4 or array(other).shape[-3:] != (len(weight), 1, 1):
        return False
    if array(other).size != len(weight) or array(other).ndim > 4:
        return False
    by_channel, shift = array(other).ravel(), sum(bias, np.zeros(len(weight), weight.dtype))
    folded = ((weight.T * by_channel).T, shift * by_channel) if step.op_type == "Mul" else (weight, shift + by_channel)
    conv.resize_inputs(3)
    for place, value in enumerate(folded, 1):
        conv.replace_input_with(place, Writer.before(conv).value(np.ascontiguousarray(value)))
    replace_value(step.outputs[0], output)
    Writer.before(conv).graph.remove(step, safe=True)
    return True


def _unfuse(node: Node) -> None:
    """ONNX Runtime joins a layer with its activation in a file that it optimises, and will do so again."""
    settings, writer, [fused] = options(node), Writer.before(node), node.outputs
    activation, numbers = settings.pop("activation"), [*settings.pop("activation_params", [])]
    named = {name: settings.pop(f"activation_{name}") for name in ("alpha", "beta") if f"activation_{name}" in settings}
    layer = writer.node(node.op_type.removeprefix("Fused"), 1, *node.inputs[:3], **settings)
    layer.name, [x] = node.name, layer.outputs
    x.type, x.shape = fused.type, fused.shape
    for summand in filter(None, node.inputs[3:]):
        x = writer.op("Add", x, summand)
    if activation == "Clip":
        x = writer.op(activation, x, *map(np.float32, numbers))
    else:
        x = writer.op(activation, x, **named, **dict(zip(("alpha", "beta"), numbers, strict=False)))
    replace_value(fused, x)
    writer.graph.remove(node, safe=True)
