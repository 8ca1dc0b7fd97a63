"""Writes an ONNX graph one operator at a time."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, count
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, TensorProto, helper, numpy_helper
from torch import Tensor

from tersa.deploy.folder import INPUT, ONNX_DATA, WithExternalData
from tersa.models.traced_spec import Signature

OPSET = 23  # the first with Attention
IR_VERSION = 11
INLINED = "part"  # how the names begin of the nodes that `inline` copies
LARGE_CONSTANT = 100_000  # bytes
MAX_INLINE = 2_000_000_000  # bytes of large constants; a protocol buffer holds 2 GiB
ALIGNMENT = 65_536  # of external data, so that a runtime can map it

# The name of a value in the graph, or a constant.
Operand = str | Tensor | np.ndarray | np.generic | Sequence[int] | int


class Graph:
    takes_empty = True  # whether its runtimes cope with a tensor of no elements
    weights_by_row = False  # whether static int8 weights are stored as (out, in)
    packs_int8 = True  # whether its runtime rearranges int8 weights, but only those within one level of their use

    def __init__(self, opset: int = OPSET) -> None:
        self.model = helper.make_model(
            helper.make_graph([], "tersa", [], []),
            opset_imports=[helper.make_opsetid("", opset)],
            ir_version=IR_VERSION,
            producer_name="tersa",
        )
        self.scope = self.model.graph  # the graph or subgraph that is being written
        self.depth = 0  # of that subgraph
        self._numbers = count()
        self.constants: dict[str, np.ndarray] = {}
        self.signature: Signature | None = None

    def pixels(self, signature: Signature | None = None) -> str:
        """The input, in float32 with its channels first. With a signature, the file's ends follow that."""
        self.signature = signature
        if signature is None:
            return INPUT
        x = signature.input
        x = x if signature.input_type == "float32" else self.op("Cast", x, to=TensorProto.FLOAT)
        return self.op("Transpose", x, perm=[0, 3, 1, 2]) if signature.channels_last else x

    def emit(self, node: onnx.NodeProto) -> None:
        self.scope.node.append(node)

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        return self.multi_op(kind, 1, *operands, **attributes)[0]

    def multi_op(self, kind: str, outputs: int | Sequence[bool], *operands: Operand, **attributes: Any) -> list[str]:
        """An operator with several outputs: a count, or which of its optional ones are wanted."""
        wanted = [True] * outputs if isinstance(outputs, int) else outputs
        names = [self._fresh(kind) if want else "" for want in wanted]
        inputs = [self.name(operand) for operand in operands]
        self.emit(helper.make_node(kind, inputs, names, names[0], **attributes))
        return [name for name in names if name]

    def like(self, node: onnx.NodeProto, *operands: Operand) -> list[str]:
        """Another graph's operator, on these operands."""
        names = [output and self._fresh(node.op_type) for output in node.output]
        inputs = [self.name(operand) for operand in operands]
        copy = onnx.NodeProto(op_type=node.op_type, name=names[0], input=inputs, output=names, attribute=node.attribute)
        if node.domain:
            copy.domain = node.domain
            if all(entry.domain != node.domain for entry in self.model.opset_import):
                self.model.opset_import.add(domain=node.domain, version=1)
        self.emit(copy)
        return names

    def slice(self, x: str, start: int = 0, stop: int | None = None) -> str:
        """x[:, start:stop]"""
        if (start, stop) == (0, None):
            return x
        return self.op("Slice", x, [start], [np.iinfo(np.int64).max if stop is None else stop], [1])

    def inline(self, other: GraphProto, *operands: Operand) -> list[str]:
        """Copies another graph into this one, and returns its outputs."""
        part = self._fresh(INLINED)
        names = {formal.name: self.name(operand) for formal, operand in zip(other.input, operands, strict=True)}
        names |= {"": ""} | {tensor.name: self.name(numpy_helper.to_array(tensor)) for tensor in other.initializer}
        for node in other.node:
            names |= {output: f"{part}/{output}" for output in node.output if output}
            inputs, outputs = ([names[name] for name in ends] for ends in (node.input, node.output))
            copy = onnx.NodeProto(op_type=node.op_type, input=inputs, output=outputs, attribute=node.attribute)
            copy.name = outputs[0]
            self.emit(copy)
        return [names[output.name] for output in other.output]

    def each_image(
        self, batch: str, shape: Sequence[int], body: Callable[[str], list[str]], rank: int = 1
    ) -> list[str]:
        """Runs `body` on one image at a time, as a batch of one, and stacks each of its float32 results.

        Without its batch, a result has this many axes.
        """
        node, image = self.scope.node.add(op_type="Scan", name=self._fresh("Scan"), input=[batch]), self._fresh("image")
        node.attribute.append(helper.make_attribute("num_scan_inputs", 1))
        subgraph = self._subgraph(
            node, "body", lambda: [self.op("Squeeze", row, [0]) for row in body(self.op("Unsqueeze", image, [0]))]
        )
        subgraph.input.append(helper.make_tensor_value_info(image, TensorProto.FLOAT, shape))
        for row in subgraph.output:  # ONNX Runtime 1.23 must be told the rank, which it cannot infer through an If
            row.CopyFrom(helper.make_tensor_value_info(row.name, TensorProto.FLOAT, [None] * rank))
        node.output.extend(self._fresh("Scan") for _ in subgraph.output)
        return list(node.output)

    def either(self, condition: str, then: Callable[[], list[str]], otherwise: Callable[[], list[str]]) -> list[str]:
        """Writes an If, of which only the branch that is taken runs."""
        node = self.scope.node.add(op_type="If", name=self._fresh("If"), input=[condition])
        taken = self._subgraph(node, "then_branch", lambda: [self.op("Identity", result) for result in then()])
        self._subgraph(node, "else_branch", lambda: [self.op("Identity", result) for result in otherwise()])
        node.output.extend(self._fresh("If") for _ in taken.output)
        return list(node.output)

    def finish(
        self, input_shape: Sequence[int], result: str, output: str, shape: Sequence[int], batch: int | str = "batch"
    ) -> bytes:
        """Both shapes are for one image."""
        graph = self.model.graph
        if self.signature:
            self._sign(self.signature, input_shape, result, batch)
        else:
            graph.input.append(helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, [batch, *input_shape]))
            self.add_output(result, output, [batch, *shape])
        needed = _drop_unused(graph)
        large = {name: one for name, one in self.constants.items() if name in needed and one.nbytes > LARGE_CONSTANT}
        if sum(array.nbytes for array in large.values()) > MAX_INLINE:
            data = _external(graph, large)
            return WithExternalData(self.model.SerializeToString(), data)
        graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in large.items())
        return self.model.SerializeToString()

    def _sign(self, signature: Signature, input_shape: Sequence[int], result: str, batch: int | str) -> None:
        batch = (signature.batch or batch) if isinstance(batch, str) else batch
        takes, gives = (helper.np_dtype_to_tensor_dtype(np.dtype(kind)) for kind in signature.types)
        shape = [batch, *signature.input_shape(tuple(input_shape))]
        self.model.graph.input.append(helper.make_tensor_value_info(signature.input, takes, shape))
        result = self.op("Cast", self.op("Reshape", result, [-1, *signature.output_shape]), to=gives)
        self.add_output(result, signature.output, [batch, *signature.output_shape], gives)
        helper.set_model_props(self.model, signature.metadata)

    def add_output(self, result: str, name: str, shape: Sequence[int | str], kind: int = TensorProto.FLOAT) -> None:
        """Adds an output, before those that were added earlier."""
        self.model.graph.node.append(helper.make_node("Identity", [result], [name]))
        self.model.graph.output.insert(0, helper.make_tensor_value_info(name, kind, shape))

    def name(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        array = operand.detach().numpy() if isinstance(operand, Tensor) else np.asarray(operand)
        if isinstance(operand, int | Sequence) and array.dtype.kind == "i":  # 32 bits in NumPy 1 on Windows
            array = array.astype(np.int64)
        if self.packs_int8 and self.depth > 1 and array.dtype == np.int8 and array.ndim > 1:
            return self.local(array)
        return self._constant(array)

    def local(self, array: np.ndarray) -> str:
        """Weights that ONNX Runtime must find in this subgraph, to use its fast kernel. It folds the Reshape."""
        if array.nbytes <= LARGE_CONSTANT:
            return self._constant(array)
        return self.op("Reshape", array.ravel(), array.shape)

    def _constant(self, array: np.ndarray) -> str:
        name = self._fresh("constant")
        self.constants[name] = array
        # A runtime copies a subgraph at each level of nesting, so weights stay outside. Shapes must be found inside.
        if array.nbytes <= LARGE_CONSTANT:
            self.scope.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _subgraph(self, node: onnx.NodeProto, name: str, write: Callable[[], list[str]]) -> GraphProto:
        """No constant is shared with another graph: a runtime would hold it twice."""
        outer, inner = self.scope, node.attribute.add(name=name, type=AttributeProto.GRAPH).g
        self.scope, self.depth, inner.name = inner, self.depth + 1, name
        inner.output.extend(helper.make_tensor_value_info(result, TensorProto.FLOAT, None) for result in write())
        self.scope, self.depth = outer, self.depth - 1
        return inner

    def _fresh(self, stem: str) -> str:
        taken = (self.signature.input, self.signature.output) if self.signature else ()  # as Keras's Identity_1
        return next(name for number in self._numbers if (name := f"{stem}_{number}") not in taken)


def _external(graph: GraphProto, constants: dict[str, np.ndarray]) -> bytearray:
    """The content of the data file, to which the graph's new initializers point."""
    sizes = (math.ceil(array.nbytes / ALIGNMENT) * ALIGNMENT for array in constants.values())
    *starts, end = accumulate(sizes, initial=0)
    data = bytearray(end)
    for (name, array), start in zip(constants.items(), starts, strict=True):
        np.ndarray(array.shape, array.dtype, data, start)[...] = array
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = graph.initializer.add(name=name, data_type=kind, dims=array.shape, data_location=TensorProto.EXTERNAL)
        for key, value in {"location": ONNX_DATA, "offset": start, "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
    return data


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
