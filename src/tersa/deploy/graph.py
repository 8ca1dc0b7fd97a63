"""Writes an ONNX graph one operator at a time."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

OPSET = 23  # the first with Attention
IR_VERSION = 11
INPUT = "pixel_values"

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
        self._numbers = count()

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        return self.multi_op(kind, 1, *operands, **attributes)[0]

    def multi_op(self, kind: str, outputs: int | Sequence[bool], *operands: Operand, **attributes: Any) -> list[str]:
        """An operator with several outputs: a count, or which of its optional ones are wanted."""
        wanted = [True] * outputs if isinstance(outputs, int) else outputs
        names = [self._fresh(kind) if want else "" for want in wanted]
        inputs = [self._name(operand) for operand in operands]
        self.model.graph.node.append(helper.make_node(kind, inputs, names, names[0], **attributes))
        return [name for name in names if name]

    def slice(self, x: str, start: int = 0, stop: int | None = None) -> str:
        """x[:, start:stop]"""
        if (start, stop) == (0, None):
            return x
        return self.op("Slice", x, [start], [np.iinfo(np.int64).max if stop is None else stop], [1])

    def inline(self, other: onnx.GraphProto, *operands: Operand) -> list[str]:
        """Copies another graph into this one, and returns its outputs."""
        part = onnx.compose.add_prefix_graph(other, self._fresh("part") + "/")
        for formal, operand in zip(part.input, operands, strict=True):
            self.model.graph.node.append(helper.make_node("Identity", [self._name(operand)], [formal.name]))
        self.model.graph.node.extend(part.node)
        self.model.graph.initializer.extend(part.initializer)
        return [output.name for output in part.output]

    def finish(self, input_shape: Sequence[int], result: str, output: str, width: int) -> bytes:
        graph = self.model.graph
        graph.node.append(helper.make_node("Identity", [result], [output]))
        graph.input.append(helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, ["batch", *input_shape]))
        graph.output.append(helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, ["batch", width]))
        self._drop_unused(output)
        return self.model.SerializeToString()

    def _drop_unused(self, output: str) -> None:
        graph, needed = self.model.graph, {output}
        for index in reversed(range(len(graph.node))):
            if needed.isdisjoint(graph.node[index].output):
                del graph.node[index]
            else:
                needed.update(filter(None, graph.node[index].input))
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in needed:
                del graph.initializer[index]

    def _fresh(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        array = operand.detach().numpy() if isinstance(operand, Tensor) else np.asarray(operand)
        self.model.graph.initializer.append(numpy_helper.from_array(array, name := self._fresh("constant")))
        return name
