"""A traced model as ONNX operators, with some of its layers in int8."""

from collections.abc import Collection

from tersa.deploy.computation import Computation
from tersa.deploy.graph import Graph
from tersa.deploy.traced import Copier, Traced
from tersa.deploy.traced_int8 import Calibrated, Int8Copier
from tersa.models.spec import output_name
from tersa.models.traced_spec import TracedSpec


def traced_computation(spec: TracedSpec, model: Traced | Calibrated, int8: Collection[int] = ()) -> Computation:
    """`int8` holds the numbers of a calibrated model's layers."""

    def write(graph: Graph, pixels: str) -> str:
        copier = Copier(graph, model) if isinstance(model, Traced) else Int8Copier(graph, model, int8)
        return copier.write(pixels)

    traced = model if isinstance(model, Traced) else model.traced
    takes, gives = (traced.shapes[name][1:] for name in (traced.input, traced.output))
    return Computation(write, takes, output_name(spec), gives, opset=traced.opset)
