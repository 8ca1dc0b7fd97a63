"""Writes an ONNX graph one operator at a time."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, TensorProto, helper, numpy_helper
from torch import Tensor

OPSET = 23  # the first with Attention
IR_VERSION = 11
INPUT = "pixel_values"
LARGE_CONSTANT = 100_000  # bytes

# The name of a value in the graph, or a constant.
Operand = str | Tensor | np.ndarray | np.generic | Sequence[int] | int


class Graph:
    def __init__(self) -> None:
        self.model = helper.make_model(
            helper.make_graph([], "tersa", [], []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="tersa",
        )
        self.scope = self.model.graph  # the graph or subgraph that is being written
        self._numbers = count()

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        return self.multi_op(kind, 1, *operands, **attributes)[0]

    def multi_op(self, kind: str, outputs: int | Sequence[bool], *operands: Operand, **attributes: Any) -> list[str]:
        """An operator with several outputs: a count, or which of its optional ones are wanted."""
        wanted = [True] * outputs if isinstance(outputs, int) else outputs
        names = [self._fresh(kind) if want else "" for want in wanted]
        inputs = [self._name(operand) for operand in operands]
        self.scope.node.append(helper.make_node(kind, inputs, names, names[0], **attributes))
        return [name for name in names if name]

    def slice(self, x: str, start: int = 0, stop: int | None = None) -> str:
        """x[:, start:stop]"""
        if (start, stop) == (0, None):
            return x
        return self.op("Slice", x, [start], [np.iinfo(np.int64).max if stop is None else stop], [1])

    def inline(self, other: GraphProto, *operands: Operand) -> list[str]:
        """Copies another graph into this one, and returns its outputs."""
        part = onnx.compose.add_prefix_graph(other, self._fresh("part") + "/")
        for formal, operand in zip(part.input, operands, strict=True):
            self.scope.node.append(helper.make_node("Identity", [self._name(operand)], [formal.name]))
        self.scope.node.extend(part.node)
        self.scope.initializer.extend(part.initializer)
        return [output.name for output in part.output]

    def each_image(self, shape: Sequence[int], body: Callable[[str], list[str]]) -> list[str]:
        """Runs `body` on one image at a time, as a batch of one, and stacks each of its float32 results."""
        node, image = self.scope.node.add(op_type="Scan", name=self._fresh("Scan"), input=[INPUT]), self._fresh("image")
        node.attribute.append(helper.make_attribute("num_scan_inputs", 1))
        subgraph = self._subgraph(
            node, "body", lambda: [self.op("Squeeze", row, [0]) for row in body(self.op("Unsqueeze", image, [0]))]
        )
        subgraph.input.append(helper.make_tensor_value_info(image, TensorProto.FLOAT, shape))
        for row in subgraph.output:  # ONNX Runtime 1.23 must be told the rank, which it cannot infer through an If
            row.type.tensor_type.shape.dim.add()
        node.output.extend(self._fresh("Scan") for _ in subgraph.output)
        return list(node.output)

    def either(self, condition: str, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        """Only the branch that is taken runs."""
        result = self._fresh("If")
        node = self.scope.node.add(op_type="If", name=result, input=[condition], output=[result])
        self._subgraph(node, "then_branch", lambda: [self.op("Identity", then())])
        self._subgraph(node, "else_branch", lambda: [self.op("Identity", otherwise())])
        return result

    def finish(self, input_shape: Sequence[int], result: str, output: str, width: int) -> bytes:
        graph = self.model.graph
        graph.node.append(helper.make_node("Identity", [result], [output]))
        graph.input.append(helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", *input_shape]))
        graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, ["batch", width]))
        _drop_unused(graph)
        return self.model.SerializeToString()

    def _subgraph(self, node: onnx.NodeProto, name: str, write: Callable[[], list[str]]) -> GraphProto:
        """No constant is shared with another graph: a runtime would hold it twice."""
        outer, inner = self.scope, node.attribute.add(name=name, type=AttributeProto.GRAPH).g
        self.scope, inner.name = inner, name
        inner.output.extend(helper.make_tensor_value_info(result, TensorProto.FLOAT, None) for result in write())
        self.scope = outer
        return inner

    def _fresh(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        array = operand.detach().numpy() if isinstance(operand, Tensor) else np.asarray(operand)
        if isinstance(operand, int | Sequence) and array.dtype.kind == "i":  # 32 bits in NumPy 1 on Windows
            array = array.astype(np.int64)
        # A runtime copies a subgraph at each level of nesting, so weights stay outside. Shapes must be found inside.
        home = self.model.graph if array.nbytes > LARGE_CONSTANT else self.scope
        home.initializer.append(numpy_helper.from_array(array, name := self._fresh("constant")))
        return name


def _drop_unused(graph: GraphProto) -> set[str]:
    """Returns the names that the rest reads, which may belong to an outer graph."""
    needed = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint((node := graph.node[index]).output):
            del graph.node[index]
        else:
            inner = (_drop_unused(attribute.g) for attribute in node.attribute if attribute.HasField("g"))
            needed.update(filter(None, node.input), *inner)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]
    return needed
