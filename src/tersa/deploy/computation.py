"""What a model computes, apart from any runtime. A target turns it into files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
from onnx import TensorProto

from tersa.deploy.graph import OPSET, Graph
from tersa.deploy.plain import PlainGraph
from tersa.deploy.session import DRAFTED
from tersa.models.outputs import OutputActivation
from tersa.models.traced_spec import Signature
from tersa.resources import trim_heap

ACTIVATIONS: dict[OutputActivation, tuple[str, ...]] = {
    "softmax": ("Softmax",),
    "sigmoid": ("Sigmoid",),
    "log_softmax": ("LogSoftmax",),
    "log_sigmoid": ("Neg", "Softplus", "Neg"),
}


@dataclass(frozen=True)
class Gate:
    """A stage of a cascade, which answers an image if its uncertainty is at most the threshold."""

    write: Callable[[Graph, str], tuple[str, str]]  # from one image, to its logits and its uncertainty of shape (1, 1)
    threshold: float
    opset: int
    is_draft: bool

    def accepts(self, graph: Graph, uncertainty: str) -> str:
        """An uncertainty that is NaN is not within the threshold, so such an image is passed on."""
        return graph.op("LessOrEqual", uncertainty, np.float32(self.threshold))


@dataclass(frozen=True)
class Computation:
    """Its shapes are for one image."""

    write: Callable[[Graph, str], str]  # from the pixels to the output
    input_shape: tuple[int, ...]
    output: str
    output_shape: tuple[int, ...]
    one_image: bool = True  # whether `write` takes no larger batch
    opset: int = OPSET
    gates: tuple[Gate, ...] = ()  # the stages that come before it
    signature: Signature | None = None  # if the file must be called as another is
    flag: ClassVar[str] = DRAFTED  # the name of the second result, if there are gates

    def behind(self, gates: Sequence[Gate]) -> Self:
        return replace(self, gates=tuple(gates), opset=max([self.opset, *(gate.opset for gate in gates)]))

    @property
    def cascade(self) -> bool:
        return bool(self.gates)

    def ending_in(self, activation: OutputActivation) -> Self:
        """Whichever stage answers."""

        def activated(graph: Graph, x: str) -> str:
            for operator in ACTIVATIONS[activation]:
                x = graph.op(operator, x)
            return x

        def write_gate(gate: Gate, graph: Graph, pixels: str) -> tuple[str, str]:
            logits, uncertainty = gate.write(graph, pixels)
            return activated(graph, logits), uncertainty

        gates = tuple(replace(gate, write=partial(write_gate, gate)) for gate in self.gates)
        return replace(self, write=lambda graph, pixels: activated(graph, self.write(graph, pixels)), gates=gates)

    def unless_close(self, least_gap: float, multilabel: bool) -> Gate:
        """Turns it into a stage that passes on its close calls."""

        def write(graph: Graph, pixels: str) -> tuple[str, str]:
            logits = self.write(graph, pixels)
            return logits, graph.op("Neg", gap(graph, logits, multilabel))

        return Gate(write, -least_gap, self.opset, is_draft=False)

    def routed(self, graph: Graph, pixels: str, stage: int = 0) -> list[str]:
        """Writes one image's output and, in a cascade, 1 if a draft gave that or else 0."""

        def flag(drafted: bool) -> str:
            return graph.name(np.full((1, 1), drafted, np.float32))

        if not self.gates:
            return [self.write(graph, pixels)]
        if stage == len(self.gates):
            return [self.write(graph, pixels), flag(False)]
        gate = self.gates[stage]
        logits, uncertainty = gate.write(graph, pixels)
        sure = graph.op("Reshape", gate.accepts(graph, uncertainty), [1])
        return graph.either(sure, lambda: [logits, flag(gate.is_draft)], lambda: self.routed(graph, pixels, stage + 1))

    def onnx(self) -> bytes:
        """One file for any batch size, with the newest operators."""
        graph = Graph(self.opset)
        pixels = graph.pixels(self.signature)
        if self.one_image or self.gates:
            body = partial(self.routed, graph)
            result, *_ = graph.each_image(pixels, self.input_shape, body, len(self.output_shape))
        else:
            result = self.write(graph, pixels)
        if self.gates:
            self._name_flags(graph)
        return self._finish(graph, result, "batch")

    def _name_flags(self, graph: Graph) -> None:
        """They are no output, so that the file can take the original's place. `Session` makes them one."""
        graph.scope.node[-1].output[1] = self.flag

    def plain(self) -> bytes:
        """Writes a file without the gates, in opset 17 and with no control flow."""
        graph = PlainGraph()
        pixels = graph.pixels(self.signature)
        return self._finish(graph, self.write(graph, pixels), 1 if self.one_image else "batch")

    def plain_gate(self, gate: Gate) -> bytes:
        """Writes that stage alone, for one image. Its second output is its uncertainty."""
        signature = self.signature and self.signature.model_copy(update={"output": self.output})
        graph = PlainGraph()
        logits, uncertainty = gate.write(graph, graph.pixels(signature))
        graph.add_output(uncertainty, "doubt", [1, 1])
        return self._finish(graph, logits, 1)

    def for_one_image(self, graph: Graph) -> bytes:
        """Writes a file for one image. In a cascade, its second output is 1 if a draft answered."""
        result, *drafted = self.routed(graph, graph.pixels(self.signature))
        for flag in drafted:
            graph.add_output(flag, self.flag, [1, 1])
        return self._finish(graph, result, 1)

    def _finish(self, graph: Graph, result: str, batch: int | str) -> bytes:
        trim_heap()
        return graph.finish(self.input_shape, result, self.output, self.output_shape, batch)


class DraftAlone(Computation):
    """One gate, with nothing behind it. It answers every image, and its second output is 1 for those it accepts."""

    flag = "familiar"

    @classmethod
    def of(cls, gate: Gate, input_shape: tuple[int, ...], classes: int) -> Self:
        return cls(
            lambda graph, x: gate.write(graph, x)[0], input_shape, "logits", (classes,), True, gate.opset, (gate,)
        )

    @property
    def cascade(self) -> bool:
        return False

    def routed(self, graph: Graph, pixels: str, stage: int = 0) -> list[str]:
        [gate] = self.gates
        logits, uncertainty = gate.write(graph, pixels)
        return [logits, graph.op("Cast", gate.accepts(graph, uncertainty), to=TensorProto.FLOAT)]

    def plain(self) -> bytes:
        return self.for_one_image(PlainGraph())

    def _name_flags(self, graph: Graph) -> None:
        graph.add_output(graph.scope.node[-1].output[1], self.flag, ["batch", 1])


def gap(graph: Graph, logits: str, multilabel: bool) -> str:
    """Writes the first logit minus the second, in the closest decision. Its shape is (1, 1)."""
    if multilabel:
        return graph.op("ReduceMin", graph.op("Abs", logits), [1])
    best = graph.multi_op("TopK", 2, logits, [2])[0]
    return graph.op("Sub", graph.slice(best, stop=1), graph.slice(best, 1))
