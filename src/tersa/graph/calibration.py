"""Int8's one calibration. It runs any graph on a few images, and quantises each of its layers.

The search can then write that graph, or any other with the same layers, in a fraction of a second.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from onnx_ir import Graph, Value
from torch import Tensor

from tersa.graph.conv_int8 import ConvInputs, Int8Conv, chains, equalized, equalizing_gain
from tersa.graph.layers import Layer, layers
from tersa.graph.linear_int8 import Int8Linear, LinearInputs, static_range
from tersa.graph.nodes import is_float, static_shape
from tersa.graph.saving import session_of

CLIPS = "Relu", "Clip"  # a quantiser's own range does their work
FOLLOWERS = "Add", "Concat", "MaxPool"  # they stay in int8 if their inputs are

Images = Callable[[], Iterable[np.ndarray]]  # batches of one


@dataclass(frozen=True)
class Calibration:
    """Each part is by the name of a layer, or of a map."""

    linears: dict[str, Int8Linear]
    convs: dict[str, Int8Conv]
    gains: dict[str, np.ndarray]  # that equalise a convolution's channels
    ranges: dict[str, np.ndarray]  # a map's step and zero point
    macs: dict[str, np.ndarray]

    def arrays(self) -> dict[str, np.ndarray]:
        """All of it, to be saved."""
        return {
            json.dumps([part, name, field]): array
            for part, entries in vars(self).items()
            for name, entry in entries.items()
            for field, array in (vars(entry) if part in KINDS else {"": entry}).items()
        }

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray]) -> Self:
        fields: dict[tuple[str, str], dict[str, np.ndarray]] = defaultdict(dict)
        for key, array in arrays.items():
            part, name, field = json.loads(key)
            fields[part, name][field] = array
        calibration = cls({}, {}, {}, {}, {})
        for (part, name), entry in fields.items():
            getattr(calibration, part)[name] = KINDS[part](**entry) if part in KINDS else entry[""]
        return calibration


KINDS: dict[str, Any] = {"linears": Int8Linear, "convs": Int8Conv}


def calibrate(graph: Graph, images: Images, threads: int | None, static: bool = False) -> Calibration:
    """Convolutions get their ranges now. With `static` so do linear layers, and no runtime is assumed."""
    gains = _gains(graph, images, threads)
    graph = equalized(graph, gains)
    every, readers = layers(graph), defaultdict[Value, list[Layer]](list)
    for layer in (layer for layer in every if not layer.is_conv):
        readers[layer.input].append(layer)
    linears = {x: LinearInputs(some) for x, some in readers.items()}
    convs = [ConvInputs(layer) for layer in every if layer.is_conv]
    extremes = {x: list[Tensor]() for x in (_maps(graph) if convs else ())}
    for seen in _activations(graph, [*{**extremes, **linears}], images, threads):
        for x, found in extremes.items():
            found.append(torch.stack(seen[x].aminmax()))
        for conv in convs:
            conv.add(seen[conv.layer.input])
        for x, inputs in linears.items():
            inputs.add(seen[x])
    ranges = {str(x.name): static_range(torch.stack(found)) for x, found in extremes.items()}
    rows = {conv.layer.name: conv.rows for conv in convs}
    rows |= {layer.name: inputs.rows for inputs in linears.values() for layer in inputs.layers}
    return Calibration(
        {name: int8 for x in readers for name, int8 in linears.pop(x).quantized(static).items()},
        {conv.layer.name: conv.quantized(float(ranges[str(conv.layer.input.name)][0]), static) for conv in convs},
        gains,
        ranges,
        {layer.name: np.array(rows[layer.name] * layer.weight.size) for layer in every},
    )


def _gains(graph: Graph, images: Images, threads: int | None) -> dict[str, np.ndarray]:
    ends = {layer.name: end for layer, end in chains(graph)}
    peaks = {name: torch.zeros(1) for name in ends}
    for seen in _activations(graph, list(ends.values()), images, threads):
        peaks = {name: peak.maximum(seen[ends[name]].abs().amax((0, 2, 3))) for name, peak in peaks.items()}
    return {name: equalizing_gain(peak) for name, peak in peaks.items()}


def _maps(graph: Graph) -> list[Value]:
    """Those that may be in int8."""
    read = [layer.input for layer in layers(graph) if layer.is_conv]
    written = [node.outputs[0] for node in graph if node.op_type in ("Conv", *CLIPS, *FOLLOWERS)]
    return read + [x for x in written if is_float(x) and len(static_shape(x)) == 4]


def _activations(
    graph: Graph, values: Sequence[Value], images: Images, threads: int | None
) -> Iterator[dict[Value, Tensor]]:
    if not values:
        return
    session = session_of(graph, threads, [str(x.name) for x in values])
    for pixels in images():
        yield (seen := dict(zip(values, map(torch.from_numpy, session.outputs(pixels)), strict=True)))
        seen.clear()  # a detector's take gigabytes, and the caller holds them while the next are made
