"""A draft as an ONNX graph. It follows `models/draft.py` step by step."""

from functools import cached_property

import numpy as np
import torch
from onnx_ir import Graph, Value

from tersa.adapt.source import FunctionModule
from tersa.graph.from_module import TRACED_OPSET, trace_module
from tersa.graph.from_vit import VitWriter, unwrapped
from tersa.graph.writer import OPSET, Writer
from tersa.models.draft import FLAT, Draft, colour_change, sampled_rows
from tersa.models.spec import Spec
from tersa.models.vit import ViT


def trace_trunk(draft: Draft) -> Graph | None:
    """From the resized pixels to the logits and the features side by side. A ViT needs no trace."""
    if isinstance(draft.trunk, ViT):
        return None
    joined = FunctionModule(draft, lambda _, x: torch.cat(draft.read(x), 1))
    return trace_module(joined, draft.resized(torch.zeros(1, *draft.preprocess.shape)))


def draft_graph(draft: Draft, trunk: Graph | None) -> Graph:
    """For one image, it gives what `Draft.observed` does."""
    writer = Writer.new((1, *draft.preprocess.shape), OPSET if trunk is None else TRACED_OPSET)
    parts = _DraftWriter(writer, draft, trunk)
    row = writer.op("Concat", parts.logits, parts.uncertainties, parts.statistics, parts.features, axis=1)
    return writer.finish(row, (1, draft.observed_width))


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
            self.logits, self.features = self.read_vit()
        else:
            [both], classes = writer.inline("trunk/", trunk, self.resized()), draft.spec.classes
            self.logits, self.features = writer.slice(both, stop=classes), writer.slice(both, classes)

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
        margin = op("Neg", gap(self.writer, self.logits, draft.spec.multilabel))
        if isinstance(draft.trunk, ViT):
            spread = op("Add", op("ReduceMean", op("Mul", residual, residual), [1]), np.float32(FLAT))
            margin = op("Div", margin, spread)
        inputs = op("Concat", self.statistics, self.features, axis=1)
        scores = op("Gemm", inputs, *draft.detector.parameters(), transB=1)
        return op("Concat", margin, op("ReduceL2", residual, [1]), op("ReduceMax", scores, [1]), axis=1)

    @cached_property
    def statistics(self) -> Value:
        def mean(x: Value) -> Value:
            return op("Flatten", op("GlobalAveragePool", x))

        op, (channels, height, _) = self.op, self.draft.preprocess.shape
        colours = self.pixels if channels == 3 else op("Expand", self.pixels, [1, 3, 1, 1])
        first, *others = (op("Gather", colours, rows, axis=2) for rows in sampled_rows(height))
        contrasts = op("Concat", *(mean(op("Abs", op("Sub", other, first))) for other in others), axis=1)
        return op("Concat", mean(first), op("Log", op("Add", contrasts, np.float32(FLAT))), axis=1)
