"""Runs an ONNX file. It does not import torch."""

from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as state

from tersa.deploy.folder import ONNX_DATA, onnx_files
from tersa.deploy.heap import trim_heap
from tersa.errors import TersaError
from tersa.resources import default_threads

onnxruntime.disable_telemetry_events()

RUNTIME_ERRORS = state.Fail, state.InvalidArgument, state.InvalidGraph, state.NotImplemented, state.RuntimeException
DRAFTED = "drafted"  # inside a cascade's file: 1 for each image that a draft answered, and 0 for the others
# A model that has only that output, as bytes, since onnx is slow to import. Protocol buffers merge when joined.
DRAFTED_OUTPUT = b": b\x1e\n\x07drafted\x12\x13\n\x11\x08\x01\x12\r\n\x07\x12\x05batch\n\x02\x08\x01"


class Runtime:
    """A target's files, opened. Any number of threads may call it at once."""

    name: str
    singly = False  # whether a batch must run one image at a time

    def outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        """The model's own and, if it has a draft, a column that is true where the draft accepted the image."""
        raise NotImplementedError

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self.route(pixels)[0]

    def route(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and whether a draft accepted each image."""
        if self.singly and len(pixels) > 1:
            rows, drafted = zip(*(self.route(one[None]) for one in pixels), strict=True)
            return np.concatenate(rows), np.concatenate(drafted)
        outputs, *flags = self.outputs(pixels)
        return outputs, flags[0][:, 0] > 0 if flags else np.zeros(len(pixels), bool)


class Session(Runtime):
    name = "ONNX Runtime"

    def __init__(
        self,
        model: bytes,
        threads: int | None = None,
        cascade: bool = False,
        lanes: int = 1,
        provider: tuple[str, dict[str, Any]] | None = None,
    ) -> None:
        """The threads are shared among `lanes` calls at a time."""
        options = onnxruntime.SessionOptions()
        if data := onnx_files(model).get(ONNX_DATA):
            options.add_external_initializers_from_files_in_memory([ONNX_DATA], [data], [len(data)])
        model = model + DRAFTED_OUTPUT if cascade else model
        options.intra_op_num_threads = (threads or default_threads()) // lanes
        options.log_severity_level = 3
        # Threads that spin between calls would take the cores from decoding, or from the model timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(model, options, providers=[provider or "CPUExecutionProvider"])
        if provider and provider[0] not in self._session.get_providers():  # it would go on, on the CPU
            raise TersaError(f"ONNX Runtime could not start its {provider[0]}. Check its versions of CUDA and cuDNN.")
        # The session keeps the whole file, only to start again with another provider if this one fails.
        self._session.disable_fallback()
        self._session._model_bytes = None
        trim_heap()  # loading frees as much again as the model holds
        self._input, self.singly = (first := self._session.get_inputs()[0]).name, first.shape[:1] == [1]

    def outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {self._input: pixels})
