"""Writes operators into an ONNX graph, one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Graph, Node, Value
from torch import Tensor

from tersa.graph.files import INPUT
from tersa.graph.nodes import LAYER, image_shape, static_shape

OPSET = 23  # the first with Attention
BATCH = "batch"

Operand = Value | Tensor | np.ndarray | np.generic | Sequence[int] | int | None  # None for an input that is left out

_constants = count()


@dataclass(frozen=True)
class Writer:
    graph: Graph
    anchor: Node | None = None  # new nodes go before it, or else at the end

    @classmethod
    def new(cls, shape: Sequence[int | str], opset: int = OPSET, kind: DataType = DataType.FLOAT) -> Self:
        """Starts a graph with one input of this shape."""
        return cls(Graph([ir.val(INPUT, kind, shape)], [], nodes=[], opset_imports={"": opset}, name="tersa"))

    @classmethod
    def before(cls, node: Node) -> Self:
        assert node.graph is not None
        return cls(node.graph, node)

    @property
    def input(self) -> Value:
        return self.graph.inputs[0]

    def finish(self, result: Value, shape: Sequence[int | str | None] | None) -> Graph:
        """Gives the graph a float32 output."""
        result.dtype, result.shape = DataType.FLOAT, None if shape is None else ir.Shape(shape)
        self.graph.outputs.append(result)
        return self.graph

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> Value:
        return self.node(kind, 1, *operands, **attributes).outputs[0]

    def multi_op(self, kind: str, outputs: int, *operands: Operand, **attributes: Any) -> Sequence[Value]:
        return self.node(kind, outputs, *operands, **attributes).outputs

    def node(self, kind: str, outputs: int, *operands: Operand, **attributes: Any) -> Node:
        inputs = [None if operand is None else self.value(operand) for operand in operands]
        self._add([node := ir.node(kind, inputs, attributes, num_outputs=outputs)])
        return node

    def value(self, operand: Operand) -> Value:
        """Makes a constant of anything but a value. It shares an array's memory."""
        if isinstance(operand, Value):
            return operand
        array = operand.detach().numpy() if isinstance(operand, Tensor) else np.asarray(operand)
        if isinstance(operand, int | Sequence) and array.dtype.kind == "i":  # 32 bits in NumPy 1 on Windows
            array = array.astype(np.int64)
        return self._register(ir.val(None, const_value=ir.Tensor(array)))

    def slice(self, x: Value, start: int = 0, stop: int | None = None) -> Value:
        """x[:, start:stop]"""
        if (start, stop) == (0, None):
            return x
        return self.op("Slice", x, [start], [np.iinfo(np.int64).max if stop is None else stop], [1])

    def inline(self, prefix: str, other: Graph, *operands: Operand, mark: str | None = None) -> list[Value]:
        """Copies another graph into this one, with a prefix on its values' names, and returns its outputs."""
        copy = other.clone()
        for formal, operand in zip(copy.inputs, operands, strict=True):
            formal.replace_all_uses_with(self.value(operand))
        nodes, constants, outputs = list(copy), list(copy.initializers.values()), list(copy.outputs)
        outputs = [self.value(operands[copy.inputs.index(one)]) if one.is_graph_input() else one for one in outputs]
        copy.outputs.clear()
        copy.initializers.clear()
        copy.remove(nodes)
        for constant in constants:
            self._register(constant)
        for node in nodes:
            node.meta.update({mark: True} if mark else {})
            for output in node.outputs:
                output.name = output.name and f"{prefix}{output.name}"
        self._add(nodes)
        for domain, version in other.opset_imports.items():
            self.graph.opset_imports[domain] = max(version, self.graph.opset_imports.get(domain, 0))
        return outputs

    def each_image(
        self, batch: Value, shape: Sequence[int], body: Callable[["Writer", Value], list[Value]], rank: int
    ) -> Sequence[Value]:
        """Runs `body` on one image at a time, as a batch of one, and stacks each of its float32 results.

        Without its batch, a result has this many axes.
        """
        inner = self._subgraph(ir.val("image", DataType.FLOAT, shape))
        for result in body(inner, inner.op("Unsqueeze", inner.input, [0])):
            # ONNX Runtime 1.23 must be told the rank, which it cannot infer through an If.
            inner.finish(inner.op("Squeeze", result, [0]), [None] * rank)
        return self.multi_op("Scan", len(inner.graph.outputs), batch, num_scan_inputs=1, body=inner.graph)

    def either(self, condition: Value, *branches: Callable[["Writer"], list[Value]]) -> Sequence[Value]:
        """Writes an If, of which only the branch that is taken runs."""
        then, otherwise = self._subgraph(), self._subgraph()
        for inner, write in zip((then, otherwise), branches, strict=True):
            for result in write(inner):
                inner.finish(inner.op("Identity", result), None)
        return self.multi_op(
            "If", len(then.graph.outputs), condition, then_branch=then.graph, else_branch=otherwise.graph
        )

    def _subgraph(self, *inputs: Value) -> "Writer":
        graph = Graph(inputs, [], nodes=[], opset_imports=self.graph.opset_imports, name="part")
        return Writer(graph)

    def _add(self, nodes: list[Node]) -> None:
        if self.anchor is None:
            self.graph.extend(nodes)
        else:
            self.graph.insert_before(self.anchor, nodes)

    def _register(self, constant: Value) -> Value:
        constant.name = f"constant {next(_constants)}"
        self.graph.register_initializer(constant)
        return constant


def replace_value(old: Value, new: Value) -> None:
    """Whatever read the old value reads the new one, which takes its shape."""
    new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def chained(*graphs: Graph) -> Graph:
    """Joins graphs for one image, each to the output of the one before. The first with layers keeps its names."""
    model = next((graph for graph in graphs if any(LAYER in node.meta for node in graph)), None)
    writer = Writer.new((1, *image_shape(graphs[0])), graphs[0].opset_imports[""])
    x = writer.input
    for number, graph in enumerate(graphs):
        [x] = writer.inline("" if graph is model else f"{number}/", graph, x)
    return writer.finish(x, static_shape(graphs[-1].outputs[0]))


def exposing(graph: Graph, names: Sequence[str]) -> Graph:
    """A copy that gives the values of these names, in place of its own output."""
    writer = Writer(graph.clone())
    values = ir.convenience.create_value_mapping(writer.graph)
    writer.graph.outputs[:] = [writer.op("Identity", values[name]) for name in names]
    return writer.graph
