"""Turns a finished graph into a file, with its weights where a runtime is fastest with them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, count

import numpy as np
import onnx_ir as ir
from onnx_ir import Graph, Value
from onnx_ir.passes.common import RemoveUnusedNodesPass

from tersa.graph.files import ONNX_DATA, SCORES, WithExternalData
from tersa.graph.nodes import array
from tersa.graph.session import DRAFTED, Session
from tersa.graph.writer import Writer, exposing
from tersa.resources import trim_heap

IR_VERSIONS = {17: 8}  # by opset, where an old runtime must read it
IR_VERSION = 11
LARGE_CONSTANT = 100_000  # bytes
MAX_INLINE = 2_000_000_000  # bytes of large constants; a protocol buffer holds 2 GiB
ALIGNMENT = 65_536  # of external data, so that a runtime can map it


def onnx_bytes(graph: Graph, metadata: Mapping[str, str] | None = None, packs: bool = True) -> bytes:
    """Uses up the graph. Its ends keep their names, as do the values that Tersa reads inside it.

    Equal graphs give equal bytes. A runtime that `packs` rearranges weights for its fast kernels, but only those
    that it finds near their use.
    """
    version = IR_VERSIONS.get(graph.opset_imports[""], IR_VERSION)
    model = ir.Model(graph, ir_version=version, producer_name="tersa", metadata_props=dict(metadata or {}))
    RemoveUnusedNodesPass()(model)
    _lift_weights(graph, packs)
    named = [value for node in graph for value in node.outputs if value.name in (DRAFTED, SCORES)]
    _rename(graph, {*graph.inputs, *graph.outputs, *named})
    large = [value for value in graph.initializers.values() if array(value).nbytes > LARGE_CONSTANT]
    data = _external(large) if sum(array(value).nbytes for value in large) > MAX_INLINE else None
    trim_heap()
    content = ir.to_proto(model).SerializeToString()
    return WithExternalData(content, data) if data else content


def session_of(graph: Graph, threads: int | None, exposed: Sequence[str] = ()) -> Session:
    """Opens a graph for Tersa's own use. It gives the `exposed` values, if any are named, in place of its output."""
    return Session(onnx_bytes(exposing(graph, exposed) if exposed else graph.clone()), threads)


def _lift_weights(graph: Graph, packs: bool) -> None:
    """A runtime copies a subgraph at each level of nesting, so weights go outside. Stages share those that they can.

    Shapes must be found inside. ONNX Runtime packs a convolution's weights only in their own subgraph, and int8
    weights only within one level of it, so a Reshape that it folds brings those back.
    """
    subgraphs, lifted = list(graph.subgraphs()), dict[object, Value]()
    for subgraph in subgraphs:
        for constant in list(subgraph.initializers.values()):
            weight = array(constant)
            if not constant.uses() or weight.nbytes > LARGE_CONSTANT:
                subgraph.initializers.pop(str(constant.name))
            if not constant.uses() or weight.nbytes <= LARGE_CONSTANT:
                continue
            local = packs and (weight.ndim == 4 or (weight.dtype == np.int8 and len(subgraphs) > 1))
            if (place := (weight.ctypes.data, weight.shape, weight.strides)) not in lifted:
                lifted[place] = Writer(graph).value(weight.ravel() if local else weight)
            inner = Writer.before(subgraph[0])
            constant.replace_all_uses_with(inner.op("Reshape", lifted[place], weight.shape) if local else lifted[place])


def _rename(graph: Graph, kept: set[Value]) -> None:
    """It also drops the shapes of inner values, which a runtime infers, and whatever a tracer noted."""
    taken, numbers = {value.name for value in kept}, count()

    def fresh(stem: str) -> str:
        return next(name for number in numbers if (name := f"{stem}_{number}") not in taken)

    for value, stem in _values(graph):
        if value.name and value not in kept:
            value.name = fresh(stem)
        if not (value.is_graph_input() or value.is_graph_output()):
            value.type = value.shape = None
        value.metadata_props.clear()
    for node in graph.all_nodes():
        node.name, node.doc_string = fresh(node.op_type), None
        node.metadata_props.clear()


def _values(graph: Graph) -> Iterator[tuple[Value, str]]:
    for part in graph, *graph.subgraphs():
        yield from ((value, "input") for value in part.inputs)
        yield from ((value, "weight") for value in list(part.initializers.values()))
        yield from ((value, node.op_type) for node in part for value in node.outputs)


def _external(constants: list[Value]) -> bytearray:
    """The content of the data file, to which the constants then point."""
    sizes = (math.ceil(array(value).nbytes / ALIGNMENT) * ALIGNMENT for value in constants)
    *starts, end = accumulate(sizes, initial=0)
    data = bytearray(end)
    for value, start in zip(constants, starts, strict=True):
        weight = array(value)
        np.ndarray(weight.shape, weight.dtype, data, start)[...] = weight
        kind, shape = ir.DataType.from_numpy(weight.dtype), ir.Shape(weight.shape)
        value.const_value = ir.ExternalTensor(ONNX_DATA, start, weight.nbytes, kind, shape=shape, name=str(value.name))
    return data
