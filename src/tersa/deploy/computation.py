"""What a model computes, apart from any runtime. A target turns it into files."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from tersa.deploy.graph import INPUT, OPSET, Graph
from tersa.deploy.heap import trim_heap
from tersa.deploy.plain import PlainGraph
from tersa.deploy.session import DRAFTED


@dataclass(frozen=True)
class Gate:
    """A draft, which answers an image if its doubt is at most the threshold."""

    write: Callable[[Graph, str], tuple[str, str]]  # from one image, to its logits and its doubt of shape (1, 1)
    threshold: float


@dataclass(frozen=True)
class Computation:
    """Its shapes are for one image."""

    write: Callable[[Graph, str], str]  # from the pixels to the output
    input_shape: tuple[int, ...]
    output: str
    output_shape: tuple[int, ...]
    one_image: bool = True  # whether `write` takes no larger batch
    opset: int = OPSET
    draft: Gate | None = None

    def routed(self, graph: Graph, pixels: str) -> list[str]:
        """For one image: its output and, if there is a draft, 1 if that answered or else 0."""
        if self.draft is None:
            return [self.write(graph, pixels)]
        logits, doubt = self.draft.write(graph, pixels)
        # A doubt that is NaN is not within the threshold, so such an image falls back.
        sure = graph.op("LessOrEqual", doubt, np.float32(self.draft.threshold))
        answer = graph.either(graph.op("Reshape", sure, [1]), lambda: logits, lambda: self.write(graph, pixels))
        return [answer, graph.op("Cast", sure, to=TensorProto.FLOAT)]

    def onnx(self) -> bytes:
        """One file for any batch size, with the newest operators."""
        graph = Graph(self.opset)
        if self.one_image or self.draft:
            result, *_ = graph.each_image(self.input_shape, lambda x: self.routed(graph, x), len(self.output_shape))
        else:
            result = self.write(graph, INPUT)
        if self.draft:
            graph.scope.node[-1].output[1] = DRAFTED
        return self._finish(graph, result, "batch")

    def plain(self) -> bytes:
        """Without the draft, in opset 17 and with no control flow."""
        return self._finish(graph := PlainGraph(), self.write(graph, INPUT), 1 if self.one_image else "batch")

    def plain_draft(self) -> bytes:
        """The draft alone, for one image. Its second output is its doubt."""
        assert self.draft is not None
        logits, doubt = self.draft.write(graph := PlainGraph(), INPUT)
        graph.add_output(doubt, "doubt", [1, 1])
        return self._finish(graph, logits, 1)

    def for_one_image(self, graph: Graph) -> bytes:
        """With a draft, the second output is 1 if that answered."""
        result, *drafted = self.routed(graph, INPUT)
        for flag in drafted:
            graph.add_output(flag, DRAFTED, [1, 1])
        return self._finish(graph, result, 1)

    def _finish(self, graph: Graph, result: str, batch: int | str) -> bytes:
        trim_heap()
        return graph.finish(self.input_shape, result, self.output, self.output_shape, batch)
