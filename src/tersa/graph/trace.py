"""Traces PyTorch to ONNX, so that a reducer or a layer is written only once."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnxscript import opset18
from timm.utils import reparameterize_model
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import config as fx_config

from tersa.errors import TersaError, first_line
from tersa.graph.writer import OPSET
from tersa.models import detections  # noqa: F401  # which defines the operator
from tersa.nn.reducers.base import Reducer, Site, Tokens


def traced(module: nn.Module, example: tuple[Any, ...], **options: Any) -> onnx.ModelProto:
    """Exports a module with torch.onnx, quietly and without this machine's paths."""
    for library in "torch.onnx", "onnxscript", "onnx_ir":
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), _without_stack_traces():
        own: dict[Any, Any] = {torch.ops.tersa.survivors.default: _survivors}
        program = torch.onnx.export(
            module, example, dynamo=True, verbose=False, custom_translation_table=own, **options
        )
    assert program is not None
    model = program.model_proto
    for entry in (*model.graph.node, *model.graph.initializer):
        entry.ClearField("metadata_props")  # the exporter's notes, which may hold this machine's paths
    return model


@contextmanager
def _without_stack_traces() -> Iterator[None]:
    """To record one for each node takes a tenth of an export's time."""
    usual, fx_config.do_not_emit_stack_traces = fx_config.do_not_emit_stack_traces, True
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = usual


def _survivors(boxes, scores, overlap: float, lowest: float, most: int):  # type: ignore[no-untyped-def]
    """The exporter reads annotations as ONNX types, so the tensors have none."""
    op: Any = opset18
    limits = op.Constant(value_ints=[most]), *(op.Constant(value_floats=[float(x)]) for x in (overlap, lowest))
    kept = op.NonMaxSuppression(boxes, op.Unsqueeze(scores, [1]), *limits)  # rows of image, class and box
    places = op.Gather(kept, op.Constant(value_ints=[0, 2]), axis=1)
    only_kept = op.ScatterND(op.ConstantOfShape(op.Shape(scores)), places, op.GatherND(scores, places))
    return op.Cast(op.Greater(only_kept, op.Constant(value_float=0.0)), to=onnx.TensorProto.FLOAT)


def layer_graph(layer: nn.Module, length: int, width: int) -> ir.Graph:
    """A layer of (batch, length, width) tokens, for any batch, with its BatchNorm folded."""
    folded, example = reparameterize_model(layer).eval(), torch.zeros(3, length, width)
    with torch.no_grad():
        folded(example)  # what it computes once and keeps becomes a constant
    try:
        model = traced(folded, (example,), dynamic_shapes=({0: Dim.DYNAMIC},), opset_version=OPSET)
    except torch.onnx.OnnxExporterError as error:
        raise TersaError(
            f"The attention {type(layer).__name__} does not export to ONNX ({first_line(error.__cause__ or error)}). "
            "Its forward must not branch on a tensor's values or on the batch size."
        ) from error
    return ir.serde.deserialize_graph(model.graph)


class _Step(nn.Module):
    def __init__(self, reducer: Reducer) -> None:
        super().__init__()
        self.reducer = reducer

    def forward(self, tokens: list[Tensor], removals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Only a length can stay variable in a trace, so the count arrives as one.
        reduced = self.reducer(Tokens(*tokens), removals.shape[0])
        return reduced.values, reduced.sizes, reduced.destinations


def reducer_graph(reducer: Reducer, length: int, key_width: int, value_width: int, one: bool = False) -> ir.Graph:
    """Inputs: the fields of `Tokens`; a vector as long as the count to remove; a row as long as the sequence.

    Outputs: the values and sizes that are left, and the destinations. With `one`, it is traced to remove just one
    token, so that it can leave out steps that would be empty. OpenVINO and OpenCV fail on those, or crash.
    """
    if reducer.any_length:
        return _read_graph(type(reducer), reducer.site._replace(keep=34), 1 if one else 7)  # type: ignore[arg-type]
    return ir.serde.deserialize_graph(_trace(copy.deepcopy(reducer), length, key_width, value_width))


@cache
def _read_graph(kind: type[Reducer], site: Site, remove: int) -> ir.Graph:
    return ir.serde.deserialize_graph(_shared_graph(kind, site, remove))


def _shared_graph(kind: type[Reducer], site: Site, remove: int) -> onnx.GraphProto:
    # Sizes that all differ, so that the trace takes no two of them to be one.
    return _trace(kind(site), site.prefix + site.keep + remove, 2 * site.width, 3 * site.width)


def _trace(reducer: Reducer, length: int, key_width: int, value_width: int) -> onnx.GraphProto:
    batch, site = 3, reducer.site
    tokens = [torch.ones(batch, length, width) for width in (site.width, key_width, value_width)]
    tokens += [torch.ones(batch, length) for _ in range(3)]
    free = Dim.DYNAMIC if reducer.any_length else Dim.STATIC
    shapes = [{0: Dim.DYNAMIC, 1: free} | ({2: free} if index in (1, 2) else {}) for index in range(len(tokens))]
    example = tokens, torch.ones(length - site.prefix - site.keep)
    dynamic = shapes, {0: free if len(example[1]) > 1 else Dim.STATIC}
    try:
        graph = traced(_Step(reducer).eval(), example, dynamic_shapes=dynamic, opset_version=OPSET).graph
    except torch.onnx.OnnxExporterError as error:
        raise TersaError(
            f"The reducer {type(reducer).__name__} does not export to ONNX ({first_line(error.__cause__ or error)}). "
            "Its forward must not branch on a tensor's values or on the batch size."
        ) from error
    # Lengths are read from a constant, so that the runtime works out once all that follows from them.
    sequences = {entry.name for entry in graph.input[: len(tokens)]}
    graph.input.add(name="row")
    for node in graph.node:
        axes = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type == "Shape" and node.input[0] in sequences and axes == {"start": 1, "end": 2}:
            node.input[0] = "row"
    return graph
