"""A traced model as ONNX operators, with some of its layers in int8 and, before it, a draft at a lower resolution."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from tersa.deploy.computation import Computation, Gate
from tersa.deploy.export_cascade import margin
from tersa.deploy.graph import Graph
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


def traced_computation(spec: TracedSpec, write: Callable[[Graph, str], str], draft: Gate | None = None) -> Computation:
    return Computation(
        write, spec.preprocess.shape, output_name(spec), spec.output_shape, opset=TRACED_OPSET, draft=draft
    )


def resized_gate(spec: TracedSpec, draft: Variant, threshold: float) -> Gate:
    """Its doubt is its margin."""

    def write(graph: Graph, pixels: str) -> tuple[str, str]:
        return (logits := draft.write_resized(graph, pixels)), margin(graph, logits, spec.task == "multilabel")

    return Gate(write, threshold)
