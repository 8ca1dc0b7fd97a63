"""Runs an ONNX file. It does not import torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as state

from tersa.graph.files import ONNX, SCORES, onnx_files
from tersa.models.runtime import FileRuntime
from tersa.resources import default_threads, trim_heap

onnxruntime.disable_telemetry_events()

RUNTIME_ERRORS = (
    state.Fail,
    state.InvalidArgument,
    state.InvalidGraph,
    state.InvalidProtobuf,
    state.NotImplemented,
    state.RuntimeException,
    UnicodeDecodeError,  # if its message quotes a damaged name
)
DRAFTED = "drafted"  # inside a cascade's file: 1 for each image that a draft answered, and 0 for the others


def _output_named(name: str) -> bytes:
    """A model that has only this output, in bytes, since onnx is slow to import. Protocol buffers merge when joined."""
    field = name.encode()
    for tag in b"\nb:":  # a name, in a graph's output, in a model's graph
        field = bytes([tag, len(field)]) + field
    return field


class Session(FileRuntime):
    name = "ONNX Runtime"

    def __init__(
        self,
        model: bytes | Path,
        threads: int | None = None,
        cascade: bool = False,
        workers: int = 1,
        data: Mapping[str, Any] | None = None,
    ) -> None:
        """The threads are shared among `workers` calls at a time. `data` is the external data, by its files' names.

        From a path it starts sooner and in half the memory, but gives only the file's own outputs.
        """
        options = onnxruntime.SessionOptions()
        if isinstance(model, bytes):
            if data := data or {name: content for name, content in onnx_files(model).items() if name != ONNX}:
                sizes = [*map(len, data.values())]
                options.add_external_initializers_from_files_in_memory([*data], [*data.values()], sizes)
            self.has_argmax = SCORES.encode() in model
            if inner := [DRAFTED] * cascade + [SCORES] * self.has_argmax:
                model = model + b"".join(map(_output_named, inner))
        options.intra_op_num_threads = (threads or default_threads()) // workers
        options.log_severity_level = 4  # what it would log as an error, it also raises
        # Threads that spin between calls would take the cores from decoding, or from the model timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        # The session keeps the whole file, only to start again with another provider if this one fails.
        self._session.disable_fallback()
        self._session._model_bytes = None
        trim_heap()  # loading frees as much again as the model holds
        first = self._session.get_inputs()[0]
        self._input, batch = first.name, first.shape[0]
        self.fixed_batch = batch if isinstance(batch, int) and batch > 0 else None

    def every_output(self, pixels: np.ndarray) -> list[Any]:
        return self._session.run(None, {self._input: pixels})
