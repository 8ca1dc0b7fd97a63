"""Any module as ONNX operators, by `torch.export`. It is traced for one image, so that every shape is a constant."""

import contextlib
import io
import math
import re
import traceback
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tersa.adapt.source import FunctionModule, inference
from tersa.deploy.graph import Graph, Operand
from tersa.deploy.trace import traced
from tersa.errors import TersaError, first_line

TRACED_OPSET = 20  # the first with Gelu
FLOAT_PRODUCTS = "Conv", "MatMul", "Gemm"
# The place of each one's second factor among its inputs.
PRODUCTS = dict.fromkeys([*FLOAT_PRODUCTS, "ConvInteger", "MatMulInteger"], 1)
PRODUCTS |= dict.fromkeys(["QLinearConv", "QLinearMatMul", "QGemm"], 3)


@dataclass(frozen=True, eq=False)
class Traced:
    nodes: list[onnx.NodeProto]
    constants: dict[str, np.ndarray]
    shapes: dict[str, tuple[int, ...]]  # of the values whose shape is known
    floats: frozenset[str]  # the values in float32
    input: str
    output: str
    opset: int = TRACED_OPSET

    @classmethod
    def of(cls, graph: onnx.GraphProto, opset: int = TRACED_OPSET) -> Self:
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        shapes = {name: array.shape for name, array in constants.items()}
        floats = {name for name, array in constants.items() if array.dtype == np.float32}
        for value in (*graph.input, *graph.value_info, *graph.output):
            kind = value.type.tensor_type
            if kind.HasField("shape") and all(sizes := [axis.dim_value for axis in kind.shape.dim]):
                shapes.setdefault(value.name, tuple(sizes))
                floats |= {value.name} if kind.elem_type == onnx.TensorProto.FLOAT else set()
        # Copies, as a part of a protocol buffer keeps the whole alive, weights included.
        nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in graph.node]
        return cls(nodes, constants, shapes, frozenset(floats), graph.input[0].name, graph.output[0].name, opset)

    def followed_by(self, other: "Traced") -> Self:
        def renamed(name: str) -> str:
            return self.output if name == other.input else name and f"{self.output}/{name}"

        nodes = [
            onnx.NodeProto(
                op_type=node.op_type,
                domain=node.domain,
                input=map(renamed, node.input),
                output=map(renamed, node.output),
                attribute=node.attribute,
            )
            for node in other.nodes
        ]
        return replace(
            self,
            nodes=self.nodes + nodes,
            constants=self.constants | {renamed(name): array for name, array in other.constants.items()},
            shapes=self.shapes | {renamed(name): shape for name, shape in other.shapes.items()},
            floats=self.floats.union(map(renamed, other.floats)),
            output=renamed(other.output),
            opset=max(self.opset, other.opset),
        )

    @cached_property
    def readers(self) -> dict[str, list[onnx.NodeProto]]:
        readers: dict[str, list[onnx.NodeProto]] = {}
        for node in self.nodes:
            for name in node.input:
                readers.setdefault(name, []).append(node)
        return readers

    @cached_property
    def writers(self) -> dict[str, str]:
        """The kind of operator that gives each value."""
        return {name: node.op_type for node in self.nodes for name in node.output}

    def only_reader(self, name: str, kinds: Collection[str]) -> onnx.NodeProto | None:
        """Returns the node that reads this value, if no other does and it is of one of these kinds."""
        readers = self.readers.get(name, [])
        return readers[0] if len(readers) == 1 and readers[0].op_type in kinds and name != self.output else None

    def macs(self, node: onnx.NodeProto) -> int:
        """The multiply-adds of a convolution or a matrix product."""
        if node.op_type not in PRODUCTS:
            return 0
        names = node.input[0], node.input[PRODUCTS[node.op_type]], node.output[0]
        if not self.shapes.keys() >= {*names}:
            return 0
        x, weight, y = (self.shapes[name] for name in names)
        return math.prod(y) * (math.prod(weight[1:]) if "Conv" in node.op_type else x[-1])

    @cached_property
    def gmacs(self) -> float:
        return sum(map(self.macs, self.nodes)) / 1e9


class Copier:
    """Writes a traced module into a graph."""

    def __init__(self, graph: Graph, traced: Traced) -> None:
        self.graph, self.traced = graph, traced
        self.values: dict[str, str] = {"": ""}  # the graph's name for each of the trace's

    def write(self, x: str) -> str:
        self.values[self.traced.input] = x
        for node in self.traced.nodes:
            self.node(node)
        return self.value(self.traced.output)

    def node(self, node: onnx.NodeProto) -> None:
        self.copy(node, *map(self.value, node.input))

    def copy(self, node: onnx.NodeProto, *operands: Operand) -> None:
        self.values |= zip(node.output, self.graph.like(node, *operands), strict=True)

    def value(self, name: str) -> str:
        if name not in self.values:
            constant = self.traced.constants[name]
            self.values[name] = self.graph.local(constant) if constant.ndim == 4 else self.graph.name(constant)
        return self.values[name]


class _FourAxes(TorchFunctionMode):
    """PyTorch's attention takes any leading axes, as windows need, and the exporter only a batch and heads."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not nn.functional.scaled_dot_product_attention or not args or args[0].ndim == 4:
            return function(*args, **(kwargs or {}))
        leading = args[0].shape[:-2]

        def flat(x: Any) -> Any:
            return x.expand(*leading, *x.shape[-2:]).reshape(1, -1, *x.shape[-2:]) if isinstance(x, Tensor) else x

        mixed = function(*map(flat, args), **{name: flat(value) for name, value in (kwargs or {}).items()})
        return mixed.reshape(*leading, *mixed.shape[-2:])


def _exportable(module: nn.Module, x: Tensor) -> Tensor:
    with _FourAxes():
        return module(x)


def trace_module(module: nn.Module, example: Tensor) -> Traced:
    """Traces a module for an `example` batch of one. If that fails, the message names the model's line."""
    module = FunctionModule(module, _exportable)
    try:
        # A failed export prints the graph that it had reached.
        with inference(module), contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            graph = traced(module, (example,), opset_version=TRACED_OPSET).graph
            if not _is_whole(graph):  # onnxscript's optimiser loses constants if one value is clipped twice
                graph = traced(module, (example,), opset_version=TRACED_OPSET, optimize=False).graph
    except torch.onnx.OnnxExporterError as error:
        raise TersaError(f"This model cannot be exported: {_fault(error)}") from error
    for node in graph.node:
        if node.domain or has_subgraph(node):
            raise TersaError(
                f"This model cannot be exported: it needs the operator {node.op_type}, which is control flow or is not "
                "part of ONNX. Rewrite that step with plain tensor operations."
            )
    return Traced.of(graph)


def has_subgraph(node: onnx.NodeProto) -> bool:
    """Whether the node is control flow."""
    return any(attribute.HasField("g") for attribute in node.attribute)


def _is_whole(graph: onnx.GraphProto) -> bool:
    known = {"", *(value.name for value in (*graph.input, *graph.initializer))}
    known.update(*(node.output for node in graph.node))
    return all(known.issuperset(node.input) for node in graph.node)


def _fault(error: BaseException) -> str:
    """The operator that ONNX lacks, or else the model's line at which tracing stopped."""
    causes = list(_causes(error))
    if operator := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", "\n".join(map(str, causes))):
        return f"ONNX has no operator for {operator[1]}. Replace that call with operations that ONNX has."
    libraries = Path(torch.__file__).parent, Path(__file__).parents[1]
    frames = [frame for cause in causes for frame in traceback.extract_tb(cause.__traceback__)]
    own = [
        frame
        for frame in frames
        if frame.line and "onnx" not in frame.filename and not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    if not own:
        node = re.search(r"target=torch\.ops\.([\w.]+)", "\n".join(map(str, causes)))
        return f"{f'the operator {node[1]}' if node else 'the exporter'} failed ({first_line(causes[-1])[:200]})."
    return (
        f"tracing stopped at `{own[-1].line}`, in line {own[-1].lineno} of {Path(own[-1].filename).name} "
        f"({first_line(causes[-1])[:200]}). A forward pass must not branch on a tensor's values, or leave PyTorch."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
