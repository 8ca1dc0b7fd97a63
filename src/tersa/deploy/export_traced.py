"""A traced model as an ONNX file, with some of its layers in int8 and, before it, a draft at a lower resolution."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from tersa.deploy.export_cascade import margin
from tersa.deploy.graph import Graph
from tersa.deploy.heap import trim_heap
from tersa.deploy.session import DRAFTED
from tersa.deploy.traced import TRACED_OPSET, Copier, Traced
from tersa.deploy.traced_int8 import Calibrated, Int8Copier
from tersa.models.spec import output_name
from tersa.models.traced_spec import TracedSpec


@dataclass(frozen=True, eq=False)
class Variant:
    traced: Traced
    calibrated: Calibrated | None = None
    int8: Collection[int] = ()  # the numbers of the layers

    def write(self, graph: Graph, pixels: str) -> str:
        copier = Int8Copier(graph, self.calibrated, self.int8) if self.calibrated else Copier(graph, self.traced)
        return copier.write(pixels)

    def write_resized(self, graph: Graph, pixels: str) -> str:
        return self.write(
            graph, graph.op("Resize", pixels, "", "", self.traced.shapes[self.traced.input], mode="linear")
        )


def export_traced(spec: TracedSpec, model: Variant, resized: bool = False) -> bytes:
    """With `resized`, it is a draft on its own."""
    graph, write = Graph(TRACED_OPSET), model.write_resized if resized else model.write
    trim_heap()
    [result] = graph.each_image(spec.preprocess.shape, lambda pixels: [write(graph, pixels)], len(spec.output_shape))
    return graph.finish(spec.preprocess.shape, result, output_name(spec), spec.output_shape)


def export_with_draft(spec: TracedSpec, fallback: Variant, draft: Variant, limit: float) -> bytes:
    """The draft answers an image if its margin, as a doubt, is within the limit."""
    graph = Graph(TRACED_OPSET)

    def route(pixels: str) -> list[str]:
        logits = draft.write_resized(graph, pixels)
        within = graph.op("LessOrEqual", margin(graph, logits, spec.task == "multilabel"), np.float32(limit))
        return [
            graph.either(within, lambda: logits, lambda: fallback.write(graph, pixels)),
            graph.op("Cast", within, to=TensorProto.FLOAT),
        ]

    trim_heap()
    logits, _ = graph.each_image(spec.preprocess.shape, route)
    graph.scope.node[-1].output[1] = DRAFTED
    return graph.finish(spec.preprocess.shape, logits, "logits", spec.output_shape)
