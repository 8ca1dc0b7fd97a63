"""Traces a reducer to ONNX, once for every length, so that it is written only in PyTorch."""

import logging
import warnings
from functools import cache

import onnx
import torch
from torch import Tensor, nn
from torch.export import Dim

from tersa.deploy.graph import OPSET
from tersa.nn.reducers import find_reducer
from tersa.nn.reducers.base import Reducer, Tokens


class _Step(nn.Module):
    def __init__(self, reducer: Reducer) -> None:
        super().__init__()
        self.reducer = reducer

    def forward(self, tokens: list[Tensor], removals: Tensor) -> tuple[Tensor, Tensor]:
        # Only a length can stay variable in a trace, so the count arrives as one.
        values, sizes, _ = self.reducer(Tokens(*tokens), removals.shape[0])
        return values, sizes


@cache
def reducer_graph(name: str, prefix: int, heads: int, width: int) -> onnx.GraphProto:
    """Inputs: the fields of `Tokens`; a vector as long as the count to remove; a row as long as the sequence.

    Outputs: the values and sizes that are left.
    """
    batch, length, remove = 3, prefix + 41, 7
    tokens = [torch.ones(batch, length, width) for _ in range(2)] + [torch.ones(batch, length) for _ in range(3)]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Step(find_reducer(name)(prefix, heads)).eval(),
            (tokens, torch.ones(remove)),
            dynamic_shapes=([{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * len(tokens), {0: Dim.DYNAMIC}),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto.graph
    # Lengths are read from a constant, so that the runtime works out once all that follows from them.
    sequences = {entry.name for entry in graph.input[: len(tokens)]}
    graph.input.add(name="row")
    for node in graph.node:
        axes = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type == "Shape" and node.input[0] in sequences and axes == {"start": 1, "end": 2}:
            node.input[0] = "row"
    for entry in (*graph.node, *graph.initializer):
        entry.ClearField("metadata_props")  # stack traces, with this machine's paths
    return graph
