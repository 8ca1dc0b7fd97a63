"""A draft as ONNX operators. It follows `models/draft.py` step by step."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from onnx import TensorProto

from tersa.adapt.source import FunctionModule
from tersa.deploy.computation import Computation, Gate, gap
from tersa.deploy.export import VitWriter, unwrapped
from tersa.deploy.graph import OPSET, Graph
from tersa.deploy.int8 import Int8Linear
from tersa.deploy.traced import TRACED_OPSET, Copier, Traced, trace_module
from tersa.models.draft import FLAT, STATISTICS, Draft, colour_change, sampled_rows
from tersa.models.spec import Spec
from tersa.models.vit import ViT

GUARDED = 1e30  # the uncertainty of an image that a guard stops
UNCERTAINTIES = 3  # the margin, and the two guards'


class Observed(NamedTuple):
    """All that a draft computes. Each has a row per image."""

    logits: np.ndarray
    uncertainties: np.ndarray
    statistics: np.ndarray
    features: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, classes: int) -> "Observed":
        return cls(*np.split(rows, np.cumsum([classes, UNCERTAINTIES, STATISTICS]), axis=1))


@dataclass(frozen=True, eq=False)
class ExportedDraft:
    """A ViT is written directly, with these layers in int8. Any other trunk is traced, in float32."""

    model: Draft
    trunk: Mapping[str, Int8Linear] | Traced

    @property
    def opset(self) -> int:
        return TRACED_OPSET if isinstance(self.trunk, Traced) else OPSET

    def gate(self) -> Gate:
        def write(graph: Graph, pixels: str) -> tuple[str, str]:
            op, draft = graph.op, _DraftWriter(graph, self, pixels)
            guard_limits = np.array(limits.values[1:UNCERTAINTIES], np.float32)
            within = op("LessOrEqual", graph.slice(draft.uncertainties, 1), guard_limits)  # NaN is not within its limit
            passed = op("Cast", op("ReduceMin", op("Cast", within, to=TensorProto.FLOAT), [1]), to=TensorProto.BOOL)
            margin = graph.slice(draft.uncertainties, stop=1)
            return draft.logits, op("Where", passed, margin, np.full((1, 1), GUARDED, np.float32))

        limits = self.model.spec.limits
        return Gate(write, limits.margin, self.opset, is_draft=True)

    def answering_from(self, margin: float) -> "ExportedDraft":
        model, spec = copy.copy(self.model), self.model.spec
        model.spec = spec.model_copy(update={"limits": spec.limits.model_copy(update={"margin": -margin})})
        return ExportedDraft(model, self.trunk)

    def observed(self) -> Computation:
        """A row of its output holds the fields of `Observed`."""

        def write(graph: Graph, pixels: str) -> str:
            writer = _DraftWriter(graph, self, pixels)
            return graph.op("Concat", writer.logits, writer.uncertainties, writer.statistics, writer.features, axis=1)

        width = self.model.spec.classes + UNCERTAINTIES + STATISTICS + self.model.width
        return Computation(write, self.model.preprocess.shape, "everything", (width,), opset=self.opset)


def trace_trunk(draft: Draft) -> Traced:
    """Traces a draft, from the resized pixels to the logits and the features side by side."""
    joined = FunctionModule(draft, lambda _, x: torch.cat(draft.read(x), 1))
    return trace_module(joined, draft.resized(torch.zeros(1, *draft.preprocess.shape)))


class _DraftWriter:
    """For a batch of one image."""

    def __init__(self, graph: Graph, exported: ExportedDraft, pixels: str) -> None:
        self.graph, self.op, self.draft, self.pixels = graph, graph.op, exported.model, pixels
        if isinstance(exported.trunk, Traced):
            both, classes = Copier(graph, exported.trunk).write(self.resized()), self.draft.spec.classes
            self.logits, self.features = graph.slice(both, stop=classes), graph.slice(both, classes)
        else:
            self.logits, self.features = self.read_vit(exported.trunk)

    def resized(self) -> str:
        x, spec, channels = self.pixels, self.draft.spec, self.draft.preprocess.shape[0]
        if isinstance(spec.trunk, Spec) and spec.trunk.wrapper:
            x, channels = unwrapped(self.graph, spec.trunk, x), spec.trunk.architecture.channels
        x = self.op("Resize", x, "", "", [1, channels, *spec.size], mode="linear")
        change = colour_change(self.draft.preprocess, spec.trunk.preprocess)
        return self.op("Conv", x, *change) if change else x

    def read_vit(self, int8: Mapping[str, Int8Linear]) -> tuple[str, str]:
        draft = self.draft
        assert isinstance(draft.trunk, ViT)
        trunk, arch, taps = VitWriter(self.graph, draft.trunk, int8), draft.trunk.spec.architecture, []
        output = trunk.write(self.resized())
        for x, sizes in (trunk.after_blocks[int(block)] for block in draft.spec.taps):
            taps += [self.graph.slice(x, stop=1)] * arch.class_token + [trunk.patch_mean(x, sizes, arch.prefix)]
        features = self.op("Flatten", self.op("Concat", *taps, axis=1))
        return output if draft.head is None else trunk.linear(draft.head, features), features

    @cached_property
    def uncertainties(self) -> str:
        op, draft = self.op, self.draft
        standard = op("Mul", op("Sub", self.features, draft.centre), draft.scale)
        residual = op("Sub", standard, op("MatMul", op("MatMul", standard, draft.basis), draft.basis.T))
        margin = op("Neg", gap(self.graph, self.logits, draft.spec.multilabel))
        if isinstance(draft.trunk, ViT):
            spread = op("Add", op("ReduceMean", op("Mul", residual, residual), [1]), np.float32(FLAT))
            margin = op("Div", margin, spread)
        inputs = op("Concat", self.statistics, self.features, axis=1)
        scores = op("Gemm", inputs, *draft.detector.parameters(), transB=1)
        return op("Concat", margin, op("ReduceL2", residual, [1]), op("ReduceMax", scores, [1]), axis=1)

    @cached_property
    def statistics(self) -> str:
        def mean(x: str) -> str:
            return op("Flatten", op("GlobalAveragePool", x))

        op, (channels, height, _) = self.op, self.draft.preprocess.shape
        colours = self.pixels if channels == 3 else op("Expand", self.pixels, [1, 3, 1, 1])
        first, *others = (op("Gather", colours, rows, axis=2) for rows in sampled_rows(height))
        contrasts = op("Concat", *(mean(op("Abs", op("Sub", other, first))) for other in others), axis=1)
        return op("Concat", mean(first), op("Log", op("Add", contrasts, np.float32(FLAT))), axis=1)
