"""The plans of a user's ONNX file. Its own graph takes the place of a trace."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import nn

from tersa.adapt.source import FunctionModule
from tersa.deploy.checked_export import EXPORT_TOLERANCE, export_error
from tersa.deploy.onnx_file import OnnxFile, OnnxModule
from tersa.deploy.onnx_import import import_graph, not_imported
from tersa.deploy.traced import Traced, trace_module
from tersa.deploy.traced_int8 import traced_computation
from tersa.jobs.speedup.backends.base import Plan
from tersa.jobs.speedup.backends.traced import TracedBackend

ROUNDED_TOLERANCE = 0.05  # in float16 or int8, the order of the operations changes the result


class OnnxBackend(TracedBackend):
    @property
    def file(self) -> OnnxFile:
        return cast(OnnxModule, self.original.module).file

    @property
    def exact(self) -> Plan:
        return Plan("int8" if self.file.quantized else "fp32")

    @property
    def reproduces(self) -> bool:
        return not (self.file.half or self.file.quantized)

    def trace(self, pixels: np.ndarray) -> Traced:
        """The file's graph, and then what Tersa does to its output, such as undoing a softmax."""
        graph, outputs = import_graph(self.file, pixels.shape[1:]), self.original.module(torch.from_numpy(pixels))
        graph = replace(graph, shapes=graph.shapes | {graph.output: tuple(outputs[:1].shape)})
        error = export_error(self.run(traced_computation(self.whole, graph))(pixels), outputs.numpy())
        if not error <= (EXPORT_TOLERANCE if self.reproduces else ROUNDED_TOLERANCE):
            raise not_imported(self.file, f"its output moves by {error:.1%}")
        return graph.followed_by(trace_module(FunctionModule(nn.Identity(), self.original.forward), outputs[:1]))
