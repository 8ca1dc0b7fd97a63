"""A draft and its fallback as one ONNX file. It follows `models/cascade.py` step by step."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from onnx import TensorProto

from tersa.deploy.export import VitWriter, unwrapped
from tersa.deploy.graph import Graph
from tersa.deploy.heap import trim_heap
from tersa.deploy.int8 import Int8Linear
from tersa.deploy.session import DRAFTED
from tersa.models.cascade import FLAT, STATISTICS, Cascade, Draft, sampled_rows
from tersa.models.spec import Limits

Int8 = Mapping[str, Int8Linear] | None


def export_cascade(cascade: Cascade, draft_int8: Int8 = None, fallback_int8: Int8 = None) -> bytes:
    """Images go through it one at a time, so no answer depends on the rest of a batch."""
    graph, shape = Graph(), cascade.preprocess.shape

    def route(pixels: str) -> list[str]:
        draft = _DraftWriter(graph, cascade.draft, draft_int8, pixels, shape)
        limits = np.array(cascade.draft.spec.limits.values, np.float32)
        # A doubt that is NaN is not within its limit, so such an image falls back.
        within = graph.op("Cast", graph.op("LessOrEqual", draft.doubts, limits), to=TensorProto.FLOAT)
        drafted = graph.op("ReduceMin", within, [1])
        logits = graph.either(
            graph.op("Cast", drafted, to=TensorProto.BOOL),
            lambda: draft.logits,
            lambda: VitWriter(graph, cascade.fallback, fallback_int8).write(draft.unwrapped),
        )
        return [logits, drafted]

    trim_heap()
    logits, _ = graph.each_image(shape, route)
    graph.scope.node[-1].output[1] = DRAFTED
    return graph.finish(shape, logits, "logits", [cascade.draft.spec.classes])


def export_draft(draft: Draft, int8: Int8, shape: tuple[int, ...]) -> bytes:
    """The draft alone, for the search. A row holds its logits, doubts, image statistics and features, in that order."""
    graph = Graph()

    def everything(pixels: str) -> list[str]:
        writer = _DraftWriter(graph, draft, int8, pixels, shape)
        return [graph.op("Concat", writer.logits, writer.doubts, writer.statistics, writer.features, axis=1)]

    width = draft.spec.classes + len(Limits.model_fields) + STATISTICS + draft.spec.features
    return graph.finish(shape, graph.each_image(shape, everything)[0], "everything", [width])


def margin(graph: Graph, logits: str, multilabel: bool) -> str:
    """(1, 1): the second logit minus the first, in the closest decision."""
    if multilabel:
        return graph.op("Neg", graph.op("ReduceMin", graph.op("Abs", logits), [1]))
    best = graph.multi_op("TopK", 2, logits, [2])[0]
    return graph.op("Sub", graph.slice(best, 1), graph.slice(best, stop=1))


class _DraftWriter:
    """For a batch of one image."""

    def __init__(self, graph: Graph, draft: Draft, int8: Int8, pixels: str, shape: tuple[int, ...]) -> None:
        self.graph, self.op, self.draft, self.pixels, self.shape = graph, graph.op, draft, pixels, shape
        self.unwrapped = unwrapped(graph, draft.spec.trunk, pixels)
        trunk, arch = VitWriter(graph, draft.trunk, int8), draft.spec.trunk.architecture
        output = trunk.write(
            self.op("Resize", self.unwrapped, "", "", [1, arch.channels, *arch.image_size], mode="linear")
        )
        taps = []
        for x, sizes in (trunk.after_blocks[block] for block in draft.spec.taps):
            taps += [graph.slice(x, stop=1)] * arch.class_token + [trunk.patch_mean(x, sizes, arch.prefix)]
        self.features = self.op("Flatten", self.op("Concat", *taps, axis=1))
        self.logits = output if draft.head is None else trunk.linear(draft.head, self.features)

    @cached_property
    def doubts(self) -> str:
        op, draft, logits = self.op, self.draft, self.logits
        gap = margin(self.graph, logits, draft.spec.multilabel)
        standard = op("Mul", op("Sub", self.features, draft.centre), draft.scale)
        residual = op("Sub", standard, op("MatMul", op("MatMul", standard, draft.basis), draft.basis.T))
        scaled = op("Div", gap, op("Add", op("ReduceMean", op("Mul", residual, residual), [1]), np.float32(FLAT)))
        scores = op(
            "Gemm", op("Concat", self.statistics, self.features, axis=1), *draft.detector.parameters(), transB=1
        )

        rare = op("Identity", np.zeros((1, 1), np.float32))
        if draft.spec.rare:
            highest = op("ReduceMax", op("Gather", logits, draft.spec.rare, axis=1), [1])
            rare = highest if draft.spec.multilabel else op("Sub", highest, op("ReduceMax", logits, [1]))
        return op("Concat", scaled, op("ReduceL2", residual, [1]), op("ReduceMax", scores, [1]), rare, axis=1)

    @cached_property
    def statistics(self) -> str:
        def mean(x: str) -> str:
            return op("Flatten", op("GlobalAveragePool", x))

        op = self.op
        colours = self.pixels if self.shape[0] == 3 else op("Expand", self.pixels, [1, 3, 1, 1])
        first, *others = (op("Gather", colours, rows, axis=2) for rows in sampled_rows(self.shape[1]))
        contrasts = op("Concat", *(mean(op("Abs", op("Sub", other, first))) for other in others), axis=1)
        return op("Concat", mean(first), op("Log", op("Add", contrasts, np.float32(FLAT))), axis=1)
