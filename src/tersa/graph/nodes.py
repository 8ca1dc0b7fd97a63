"""Reads the nodes and values of a graph."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from onnx_ir import DataType, Graph, Node, Value

# What a front end says of a node, as keys of its `meta`.
LAYER = "layer"  # a product that may be quantised, and is known by its output's name
FOREIGN = "foreign"  # it comes from the user's model, and not from Tersa's own writers
WIDE = "wide"  # it needs float32's range

FLOAT_PRODUCTS = "Conv", "MatMul", "Gemm"
# The place of each one's second factor among its inputs.
PRODUCTS = dict.fromkeys([*FLOAT_PRODUCTS, "ConvInteger", "MatMulInteger"], 1)
PRODUCTS |= dict.fromkeys(["QLinearConv", "QLinearMatMul", "QGemm"], 3)


def operand(node: Node, place: int) -> Value:
    """Returns an input that the node must have."""
    value = node.inputs[place]
    assert value is not None
    return value


def is_constant(value: Value | None) -> bool:
    """Whether the value is known before the graph runs."""
    return value is not None and value.const_value is not None


def array(value: Value | None) -> np.ndarray:
    """Returns a constant's elements."""
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def options(node: Node) -> dict[str, Any]:
    """Returns a node's attributes by name."""
    return {name: attribute.value for name, attribute in node.attributes.items()}


def static_shape(value: Value | None) -> tuple[int, ...]:
    """It is empty unless the length of every axis is known."""
    return value.shape.numpy() if value is not None and value.shape and value.shape.is_static() else ()


def is_float(value: Value) -> bool:
    """Whether the value is known to be float32."""
    return value.dtype == DataType.FLOAT


def only_reader(value: Value, kinds: Collection[str]) -> Node | None:
    """Returns the node that reads this value, if nothing else does and it is of one of these kinds."""
    readers = [use.node for use in value.uses()]
    return readers[0] if len(readers) == 1 and readers[0].op_type in kinds and not value.is_graph_output() else None


def takes_one_image(graph: Graph) -> bool:
    """Whether the graph takes no larger batch."""
    return static_shape(graph.inputs[0])[:1] == (1,)


def image_shape(graph: Graph) -> tuple[int, ...]:
    """The shape of the graph's input, without its batch."""
    return tuple(length for length in [*(graph.inputs[0].shape or ())][1:] if isinstance(length, int))


def macs(node: Node) -> int:
    """The multiply-adds of a convolution or a matrix product whose shapes are known."""
    if node.op_type not in PRODUCTS:
        return 0
    x, weight, y = map(static_shape, (node.inputs[0], node.inputs[PRODUCTS[node.op_type]], node.outputs[0]))
    if not (x and weight and y):
        return 0
    return math.prod(y) * (math.prod(weight[1:]) if "Conv" in node.op_type else x[-1])


def graph_gmacs(graph: Graph) -> float:
    """Billions of multiply-adds, for a graph that was traced."""
    return sum(map(macs, graph)) / 1e9


def marked_foreign(graph: Graph) -> Graph:
    """Marks a traced graph's layers. The head is none: it costs little, and nothing averages out its errors."""
    products = [node for node in graph if node.op_type in FLOAT_PRODUCTS and is_float(node.outputs[0])]
    for node in [node for node in products if macs(node) and is_constant(node.inputs[1])][:-1]:
        node.meta[LAYER] = True
    for node in graph.all_nodes():
        node.meta[FOREIGN] = True
    return graph
