"""A design as ONNX: its stages in one graph, with the ends that its callers expect."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Graph, Value

from tersa.graph.files import SCORES
from tersa.graph.from_draft import activated, finished, gap
from tersa.graph.nodes import static_shape, takes_one_image
from tersa.graph.plain import spell_out
from tersa.graph.saving import onnx_bytes
from tersa.graph.session import DRAFTED
from tersa.graph.writer import BATCH, Writer
from tersa.models.any_spec import signature_of
from tersa.models.draft import UNCERTAINTIES
from tersa.models.spec import output_name
from tersa.targets.design import Design

FAMILIAR, DOUBT = "familiar", "doubt"  # the second output of a draft alone, and of a draft in a file of its own
GUARDED = 1e30  # the doubt about an image that a guard stops


def file_for_any_batch(design: Design) -> bytes:
    """With the newest operators. A cascade's flags are no output, so that the file can take the original's place."""
    writer, pixels = _start(design, BATCH)
    if design.cascade or takes_one_image(design.stages[0].graph):
        shape, rank = design.spec.preprocess.shape, len(design.spec.output_shape)
        result, *flags = writer.each_image(pixels, shape, partial(_routed, design, 0), rank)
    else:
        result, *flags = _routed(design, 0, writer, pixels)
    graph = _finish(design, writer, result, {FAMILIAR: flags[0]} if design.alone else {})
    for flag in flags if design.cascade else ():
        flag.name = DRAFTED
    return onnx_bytes(graph, _metadata(design))


def graph_for_one_image(design: Design) -> Graph:
    """Where it has a draft, its second output is 1 if that answered."""
    writer, pixels = _start(design, 1)
    result, *flags = _routed(design, 0, writer, pixels)
    return _finish(design, writer, result, {FAMILIAR if design.alone else DRAFTED: flag for flag in flags})


def last_stage_graph(design: Design) -> Graph:
    """It has no control flow."""
    if design.alone:
        return graph_for_one_image(design)
    signature = signature_of(design.spec)
    takes_batches = signature.takes_batches if signature else not takes_one_image(design.stages[-1].graph)
    writer, pixels = _start(design, BATCH if takes_batches else 1)
    return _finish(design, writer, _stage(design, len(design.stages) - 1, writer, pixels)[0], {})


def draft_graph_with_doubt(design: Design) -> Graph:
    """The first stage, for a caller that does the routing."""
    writer, pixels = _start(design, 1)
    result, doubt = _stage(design, 0, writer, pixels)
    graph = _finish(design, writer, result, {DOUBT: doubt})
    graph.outputs[0].name = "logits"
    return graph


def plain_file(graph: Graph, design: Design) -> bytes:
    """Writes one of those graphs in opset 17."""
    return onnx_bytes(spell_out(graph), _metadata(design), packs=False)


def _routed(design: Design, number: int, writer: Writer, pixels: Value) -> list[Value]:
    """The answer of this stage or a later one and, where there are several or a draft, 1 if a draft gave it."""

    def answered(writer: Writer) -> list[Value]:
        return [result, writer.value(np.full((1, 1), design.stages[number].is_draft, np.float32))]

    result, doubt = _stage(design, number, writer, pixels)
    if number == len(design.stages) - 1 and not design.alone:
        return answered(writer) if design.cascade else [result]
    sure = writer.op("LessOrEqual", doubt, np.float32(design.most_doubt(number)))  # so NaN is passed on
    if design.alone:
        return [result, writer.op("Cast", sure, to=DataType.FLOAT)]
    passed_on = partial(_routed, design, number + 1, pixels=pixels)
    return list(writer.either(writer.op("Reshape", sure, [1]), answered, passed_on))


def _stage(design: Design, number: int, writer: Writer, pixels: Value) -> tuple[Value, Value | None]:
    """Its output and, if that is needed, its doubt."""
    stage, doubt = design.stages[number], None
    [result] = writer.inline(f"{number}/", stage.graph, pixels)
    if stage.is_draft:
        width, limits = stage.module.raw_width, stage.module.spec.limits
        doubt = _guarded(writer, writer.slice(result, width, width + UNCERTAINTIES), limits.values)
        result = finished(writer, stage.module, writer.slice(result, stop=width))
    elif number < len(design.stages) - 1:
        doubt = writer.op("Neg", gap(writer, result, design.spec.task == "multilabel"))
    return activated(writer, result, design.undone), doubt


def _guarded(writer: Writer, uncertainties: Value, limits: list[float]) -> Value:
    op = writer.op
    within = op("LessOrEqual", writer.slice(uncertainties, 1), np.array(limits[1:UNCERTAINTIES], np.float32))
    passed = op("Cast", op("ReduceMin", op("Cast", within, to=DataType.FLOAT), [1]), to=DataType.BOOL)
    return op("Where", passed, writer.slice(uncertainties, stop=1), np.full((1, 1), GUARDED, np.float32))


def _start(design: Design, batch: int | str) -> tuple[Writer, Value]:
    """Also returns the pixels, in float32 with their channels first."""
    shape, opset = design.spec.preprocess.shape, design.stages[-1].graph.opset_imports[""]
    if (signature := signature_of(design.spec)) is None:
        writer = Writer.new((batch, *shape), opset)
        return writer, writer.input
    batch = (signature.batch or batch) if batch == BATCH else batch
    writer = Writer.new((batch, *signature.input_shape(shape)), opset, _kind(signature.input_type))
    x, writer.input.name = writer.input, signature.input
    x = x if signature.input_type == "float32" else writer.op("Cast", x, to=DataType.FLOAT)
    return writer, writer.op("Transpose", x, perm=[0, 3, 1, 2]) if signature.channels_last else x


def _finish(design: Design, writer: Writer, result: Value, columns: dict[str, Value | None]) -> Graph:
    def add_output(value: Value | None, name: str, shape: Sequence[int | str], kind: str = "float32") -> None:
        output = writer.op("Identity", value)
        output.name, output.dtype, output.shape = name, _kind(kind), ir.Shape(shape)
        writer.graph.outputs.append(output)

    batch = (static_shape(writer.input) or [BATCH])[0]
    if signature := signature_of(design.spec):
        rows, end = [batch] * signature.output_has_batch, signature.argmax or signature
        if signature.argmax:
            result = writer.op("Reshape", result, [-1] * len(rows) + [*signature.output_shape])
            result.name = SCORES
            result = writer.op("ArgMax", result, axis=signature.argmax.axis)
        result = writer.op("Reshape", result, np.array([-1] * len(rows) + [*end.output_shape], np.int64))
        result = writer.op("Cast", result, to=_kind(end.output_type))
        add_output(result, signature.output, [*rows, *end.output_shape], end.output_type)
    else:
        add_output(result, output_name(design.spec), [batch, *design.spec.output_shape])
    for name, column in columns.items():
        add_output(column, name, [batch, 1])
    return writer.graph


def _kind(name: str) -> DataType:
    return DataType.from_numpy(np.dtype(name))


def _metadata(design: Design) -> dict[str, str]:
    return signature.metadata if (signature := signature_of(design.spec)) else {}
