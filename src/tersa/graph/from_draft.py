"""A draft as an ONNX graph. It follows `models/draft.py` step by step."""

from functools import cached_property

import numpy as np
import torch
from onnx_ir import Graph, Value

from tersa.adapt.source import FunctionModule
from tersa.graph.from_module import TRACED_OPSET, trace_module
from tersa.graph.from_vit import VitWriter, unwrapped
from tersa.graph.layers import with_float_decoder
from tersa.graph.writer import OPSET, Writer
from tersa.models.draft import FLAT, Draft, colour_change, sampled_rows
from tersa.models.outputs import OutputActivation
from tersa.models.spec import Spec
from tersa.models.vit import ViT

ACTIVATIONS: dict[OutputActivation | None, tuple[str, ...]] = {
    None: (),
    "softmax": ("Softmax",),
    "sigmoid": ("Sigmoid",),
    "log_softmax": ("LogSoftmax",),
    "log_sigmoid": ("Neg", "Softplus", "Neg"),
}


def trace_trunk(draft: Draft) -> Graph | None:
    """From the resized pixels to the raw output and the features side by side. A plain ViT needs no trace."""
    if isinstance(draft.trunk, ViT) and draft.decoder is None:
        return None
    joined = FunctionModule(draft, lambda _, x: torch.cat([part.flatten(1) for part in draft.read(x)], 1))
    graph = trace_module(joined, draft.resized(torch.zeros(1, *draft.preprocess.shape)))
    return with_float_decoder(graph) if draft.spec.trunk.detects else graph


def draft_graph(draft: Draft, trunk: Graph | None) -> Graph:
    """For one image, it gives what `Draft.observed` does."""
    writer = Writer.new((1, *draft.preprocess.shape), OPSET if trunk is None else TRACED_OPSET)
    parts = _DraftWriter(writer, draft, trunk)
    row = writer.op("Concat", parts.raw, parts.uncertainties, parts.statistics, parts.features, axis=1)
    return writer.finish(row, (1, draft.observed_width))


def finished(writer: Writer, draft: Draft, raw: Value) -> Value:
    """Writes the original's output, from the start of that row."""
    spec, op = draft.spec, writer.op
    if spec.trunk.detects:
        powers, factors = draft.box_units
        return op("Mul", op("Pow", op("Reshape", raw, [1, *draft.raw_shape]), powers), factors)
    x = op("Reshape", raw, [1, *draft.raw_shape]) if spec.map else raw
    if spec.scale:
        std, mean = np.array([spec.scale.std, spec.scale.mean], np.float32).reshape(2, -1, *[1, 1] * bool(spec.map))
        x = op("Add", op("Mul", x, std), mean)
    if spec.map:
        x = op("Resize", x, None, None, [1, spec.classes, *spec.map.grid], mode="linear")
    output = activated(writer, x, spec.activation)
    if spec.map and spec.map.layout == "channels_last":
        return op("Transpose", output, perm=[0, 2, 3, 1])
    return op("Reshape", output, [1, *spec.map.shape]) if spec.map else output


def activated(writer: Writer, logits: Value, activation: OutputActivation | None) -> Value:
    """Writes an activation. The classes are on the second axis."""
    for operator in ACTIVATIONS[activation]:
        logits = writer.op(operator, logits, **({"axis": 1} if operator.endswith("Softmax") else {}))
    return logits


def gap(writer: Writer, logits: Value, multilabel: bool) -> Value:
    """Writes the first logit minus the second, in the closest decision. Its shape is (1, 1)."""
    if multilabel:
        return writer.op("ReduceMin", writer.op("Abs", logits), [1])
    best = writer.multi_op("TopK", 2, logits, [2])[0]
    return writer.op("Sub", writer.slice(best, stop=1), writer.slice(best, 1))


class _DraftWriter:
    def __init__(self, writer: Writer, draft: Draft, trunk: Graph | None) -> None:
        self.writer, self.op, self.draft, self.pixels = writer, writer.op, draft, writer.input
        if trunk is None:
            self.raw, self.features = self.read_vit()
        else:
            [both] = writer.inline("trunk/", trunk, self.resized())
            self.raw, self.features = writer.slice(both, stop=draft.raw_width), writer.slice(both, draft.raw_width)

    def resized(self) -> Value:
        x, spec, channels = self.pixels, self.draft.spec, self.draft.preprocess.shape[0]
        if isinstance(spec.trunk, Spec) and spec.trunk.wrapper:
            x, channels = unwrapped(self.writer, spec.trunk, x), spec.trunk.architecture.channels
        x = self.op("Resize", x, None, None, [1, channels, *spec.size], mode="linear")
        change = colour_change(self.draft.preprocess, spec.trunk.preprocess)
        return self.op("Conv", x, *change) if change else x

    def read_vit(self) -> tuple[Value, Value]:
        draft = self.draft
        assert isinstance(draft.trunk, ViT)
        trunk, arch, taps = VitWriter(self.writer, draft.trunk), draft.trunk.spec.architecture, []
        output = trunk.write(self.resized())
        for x, sizes in (trunk.after_blocks[int(block)] for block in draft.spec.taps):
            taps += [self.writer.slice(x, stop=1)] * arch.class_token + [trunk.patch_mean(x, sizes, arch.prefix)]
        features = self.op("Flatten", self.op("Concat", *taps, axis=1))
        return output if draft.head is None else trunk.linear(draft.head, features), features

    @cached_property
    def uncertainties(self) -> Value:
        op, draft = self.op, self.draft
        standard = op("Mul", op("Sub", self.features, draft.centre), draft.scale)
        residual = op("Sub", standard, op("MatMul", op("MatMul", standard, draft.basis), draft.basis.T))
        inputs = op("Concat", self.statistics, self.features, axis=1)
        scores = op("Gemm", inputs, *draft.detector.parameters(), transB=1)
        return op("Concat", self.margin(residual), op("ReduceL2", residual, [1]), op("ReduceMax", scores, [1]), axis=1)

    def margin(self, residual: Value) -> Value:
        op, draft = self.op, self.draft
        if not draft.spec.decides:
            return self.writer.value(np.zeros((1, 1), np.float32))
        margin = op("Neg", gap(self.writer, self.raw, draft.spec.multilabel))
        if not isinstance(draft.trunk, ViT):
            return margin
        return op("Div", margin, op("Add", op("ReduceMean", op("Mul", residual, residual), [1]), np.float32(FLAT)))

    @cached_property
    def statistics(self) -> Value:
        def mean(x: Value) -> Value:
            return op("Flatten", op("GlobalAveragePool", x))

        op, (channels, height, _) = self.op, self.draft.preprocess.shape
        colours = self.pixels if channels == 3 else op("Expand", self.pixels, [1, 3, 1, 1])
        first, *others = (op("Gather", colours, rows.tolist(), axis=2) for rows in sampled_rows(height))
        contrasts = op("Concat", *(mean(op("Abs", op("Sub", other, first))) for other in others), axis=1)
        return op("Concat", mean(first), op("Log", op("Add", contrasts, np.float32(FLAT))), axis=1)
