"""The layers of a graph that can run in int8."""

import math
import re
from typing import NamedTuple

import numpy as np
from onnx_ir import Graph, Node, Value

from tersa.graph.nodes import (
    FLOAT_PRODUCTS,
    FOREIGN,
    LAYER,
    array,
    is_constant,
    only_reader,
    operand,
    options,
    static_shape,
)

FEWEST_WEIGHTS = 256
WEIGHTED = re.compile("Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN")


class Layer(NamedTuple):
    node: Node
    output: Value  # with its bias added
    added: Value | None  # that bias

    @property
    def name(self) -> str:
        return str(self.node.outputs[0].name)

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def input(self) -> Value:
        return operand(self.node, 0)

    @property
    def weight(self) -> np.ndarray:
        """Its first axis is the output's."""
        weight = array(self.node.inputs[1])
        return weight if self.is_conv or options(self.node).get("transB") else weight.T

    @property
    def bias(self) -> np.ndarray:
        return np.zeros(len(self.weight), np.float32) if self.added is None else array(self.added)


def layers(graph: Graph) -> list[Layer]:
    """Lists those that the front end marked, and that are worth quantising."""
    return [layer for node in graph if LAYER in node.meta and (layer := _layer(node))]


def weighted_nodes(graph: Graph) -> dict[Node, str]:
    """Those of the user's model that multiply by a matrix or a kernel of floats, in branches too, with their names."""

    def has_weights(node: Node) -> bool:
        constants = (array(value) for value in node.inputs if is_constant(value))
        return bool(WEIGHTED.search(node.op_type)) and any(x.ndim > 1 and x.dtype.kind == "f" for x in constants)

    nodes = filter(has_weights, (node for node in graph.all_nodes() if FOREIGN in node.meta))
    return {node: f"{node.name or node.outputs[0].name} ({node.op_type})" for node in nodes}


def with_float_decoder(graph: Graph) -> Graph:
    """Unmarks a detector's layers that turn features into boxes, as int8 would move those by whole pixels.

    They are the last on any path to the output, and all linear layers that read as many rows: the queries.
    """

    def rows(node: Node) -> int | None:
        return None if node.op_type == "Conv" else math.prod(static_shape(node.inputs[0])[:-1])

    last, reached = list[Node](), {*graph.outputs}
    for node in reversed(graph):
        if reached.isdisjoint(node.outputs):
            continue
        if node.op_type in FLOAT_PRODUCTS and is_constant(node.inputs[1]):
            last.append(node)
        else:
            reached.update(filter(None, node.inputs))
    queries = set(map(rows, last)) - {None}
    for layer in layers(graph):
        if layer.node in last or rows(layer.node) in queries:
            del layer.node.meta[LAYER]
    return graph


def _layer(node: Node) -> Layer | None:
    output, bias, settings = node.outputs[0], next(iter(node.inputs[2:]), None), options(node)
    layer = Layer(node, output, bias)
    outputs = layer.weight.shape[:1]
    if bias and not (is_constant(bias) and array(bias).shape == outputs):
        return None
    if layer.is_conv:  # one of a single position, as in squeeze-and-excitation, has nothing to gain
        return layer if layer.weight.ndim == 4 and static_shape(output)[2:] != (1, 1) else None
    scaled = settings.get("transA", 0) or (settings.get("alpha", 1), settings.get("beta", 1)) != (1, 1)
    if layer.weight.ndim != 2 or layer.weight.size < FEWEST_WEIGHTS or scaled:
        return None
    if not bias and (add := only_reader(output, ["Add"])):
        other = add.inputs[add.inputs[0] is output]
        if is_constant(other) and array(other).shape == outputs:
            return Layer(node, add.outputs[0], other)
    return layer


def norm_before(x: Value) -> Node | None:
    """Returns the normalisation that gives this value, if a scale for each channel can be folded into it."""
    norm = x.producer()
    if norm is None or norm.op_type not in ("LayerNormalization", "RMSNormalization") or x is not norm.outputs[0]:
        return None
    weights = list(filter(None, norm.inputs[1:]))
    return norm if all(is_constant(weight) and array(weight).ndim == 1 for weight in weights) else None
