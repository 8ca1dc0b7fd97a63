"""Runs an ONNX file on the CPU. It does not import torch."""

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as state

from tersa.deploy.folder import ONNX_DATA, onnx_files
from tersa.deploy.heap import trim_heap
from tersa.resources import default_threads

onnxruntime.disable_telemetry_events()

RUNTIME_ERRORS = state.Fail, state.InvalidArgument, state.InvalidGraph, state.NotImplemented, state.RuntimeException
DRAFTED = "drafted"  # inside a file with a draft: 1 for each image that the draft answered, and 0 for the others


class Session:
    def __init__(self, model: bytes, threads: int | None = None, has_draft: bool = False, singly: bool = False) -> None:
        """With `singly`, a batch runs one image at a time."""
        self._singly = singly
        options = onnxruntime.SessionOptions()
        if data := onnx_files(model).get(ONNX_DATA):
            options.add_external_initializers_from_files_in_memory([ONNX_DATA], [data], [len(data)])
        model = _with_drafted_output(model) if has_draft else model
        options.intra_op_num_threads = threads or default_threads()
        options.log_severity_level = 3
        # Threads that spin between calls would take the cores from decoding, or from the model timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        # The session keeps the whole file, only to start again with another provider if this one fails.
        self._session.disable_fallback()
        self._session._model_bytes = None
        trim_heap()  # loading frees as much again as the model holds
        self._input = self._session.get_inputs()[0].name

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self.route(pixels)[0]

    def outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {self._input: pixels})

    def route(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and whether a draft gave each row."""
        if self._singly and len(pixels) > 1:
            rows, drafted = zip(*(self.route(one[None]) for one in pixels), strict=True)
            return np.concatenate(rows), np.concatenate(drafted)
        outputs, *flags = self.outputs(pixels)
        return outputs, flags[0][:, 0] > 0 if flags else np.zeros(len(pixels), bool)


def _with_drafted_output(model: bytes) -> bytes:
    """Protocol buffers merge when they are joined, so this needs no parsing of the model."""
    import onnx  # slow to import, and only needed here

    output = onnx.helper.make_tensor_value_info(DRAFTED, onnx.TensorProto.FLOAT, ["batch", 1])
    return model + onnx.ModelProto(graph=onnx.GraphProto(output=[output])).SerializeToString()
