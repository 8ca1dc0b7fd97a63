"""Any module as ONNX operators, by `torch.export`. It is traced for one image, so that every shape is a constant."""

import contextlib
import io
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tersa.adapt.source import FunctionModule, inference
from tersa.errors import TersaError, first_line
from tersa.graph.canonical import canonical
from tersa.graph.nodes import marked_foreign
from tersa.graph.trace import traced

TRACED_OPSET = 20  # the first with Gelu


class _PlainAttention(TorchFunctionMode):
    """PyTorch's attention takes any leading axes, as windows need, and the exporter only a batch and heads.

    After a boolean mask, the exporter also searches the whole map for NaN, so such a mask is made additive.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not nn.functional.scaled_dot_product_attention or not args:
            return function(*args, **kwargs)
        if (mask := kwargs.get("attn_mask")) is not None and mask.dtype == torch.bool:
            kwargs = kwargs | {"attn_mask": torch.where(mask, 0.0, torch.finfo().min)}
        if args[0].ndim == 4:
            return function(*args, **kwargs)
        leading = args[0].shape[:-2]

        def flat(x: Any) -> Any:
            return x.expand(*leading, *x.shape[-2:]).reshape(1, -1, *x.shape[-2:]) if isinstance(x, Tensor) else x

        mixed = function(*map(flat, args), **{name: flat(value) for name, value in kwargs.items()})
        return mixed.reshape(*leading, *mixed.shape[-2:])


def _exportable(module: nn.Module, x: Tensor) -> Tensor:
    with _PlainAttention():
        return module(x)


def trace_module(module: nn.Module, example: Tensor) -> ir.Graph:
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
        if node.domain or any(attribute.HasField("g") for attribute in node.attribute):
            raise TersaError(
                f"This model cannot be exported: it needs the operator {node.op_type}, which is control flow or is not "
                "part of ONNX. Rewrite that step with plain tensor operations."
            )
    return foreign_graph(graph, {"": TRACED_OPSET})


def foreign_graph(proto: onnx.GraphProto, opsets: dict[str, int]) -> ir.Graph:
    """Reads the graph of a user's model, with its layers marked."""
    # Copies, as a part of a protocol buffer keeps the whole alive, and unpacks a weight whenever it is read.
    weights = {tensor.name: ir.Tensor(onnx.numpy_helper.to_array(tensor)) for tensor in proto.initializer}
    for tensor in proto.initializer:
        tensor.ClearField("raw_data")
    graph = ir.serde.deserialize_graph(onnx.GraphProto.FromString(proto.SerializeToString()))
    for name, weight in weights.items():
        graph.initializers[name].const_value = weight
    graph.opset_imports[""] = opsets[""]
    graph.opset_imports.update({node.domain: opsets.get(node.domain, 1) for node in canonical(graph).all_nodes()})
    return marked_foreign(graph)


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
