"""A draft and its fallback as ONNX operators. It follows `models/cascade.py` step by step."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
from onnx import TensorProto

from tersa.deploy.computation import Computation, Gate
from tersa.deploy.export import VitWriter, unwrapped, vit_computation
from tersa.deploy.graph import Graph
from tersa.deploy.int8 import Int8Linear
from tersa.models.cascade import FLAT, STATISTICS, Cascade, Draft, sampled_rows
from tersa.models.spec import Limits

GUARDED = 1e30  # the doubt of an image that a guard stops

Int8 = Mapping[str, Int8Linear] | None


def cascade_computation(cascade: Cascade, draft_int8: Int8 = None, fallback_int8: Int8 = None) -> Computation:
    def write(graph: Graph, pixels: str) -> tuple[str, str]:
        op, draft = graph.op, _DraftWriter(graph, cascade.draft, draft_int8, pixels, cascade.preprocess.shape)
        # A doubt that is NaN is not within its limit.
        within = op("LessOrEqual", graph.slice(draft.doubts, 1), np.array(guards, np.float32))
        passed = op("Cast", op("ReduceMin", op("Cast", within, to=TensorProto.FLOAT), [1]), to=TensorProto.BOOL)
        return draft.logits, op(
            "Where", passed, graph.slice(draft.doubts, stop=1), np.full((1, 1), GUARDED, np.float32)
        )

    threshold, *guards = cascade.draft.spec.limits.values
    return replace(vit_computation(cascade.fallback, fallback_int8), draft=Gate(write, threshold))


def draft_computation(draft: Draft, int8: Int8, shape: tuple[int, ...]) -> Computation:
    """The draft alone, for the search. A row holds its logits, doubts, image statistics and features, in that order."""

    def write(graph: Graph, pixels: str) -> str:
        writer = _DraftWriter(graph, draft, int8, pixels, shape)
        return graph.op("Concat", writer.logits, writer.doubts, writer.statistics, writer.features, axis=1)

    width = draft.spec.classes + len(Limits.model_fields) + STATISTICS + draft.spec.features
    return Computation(write, shape, "everything", (width,))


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
        trunk, arch = VitWriter(graph, draft.trunk, int8), draft.spec.trunk.architecture
        size = [1, arch.channels, *arch.image_size]
        output = trunk.write(self.op("Resize", unwrapped(graph, draft.spec.trunk, pixels), "", "", size, mode="linear"))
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
