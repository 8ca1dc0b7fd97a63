"""Runs an ONNX file. It does not import torch."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as state

from tersa.deploy.folder import ONNX_DATA, onnx_files
from tersa.errors import TersaError
from tersa.models.traced_spec import Signature
from tersa.resources import default_threads, trim_heap

onnxruntime.disable_telemetry_events()

RUNTIME_ERRORS = (
    state.Fail,
    state.InvalidArgument,
    state.InvalidGraph,
    state.InvalidProtobuf,
    state.NotImplemented,
    state.RuntimeException,
)
DRAFTED = "drafted"  # inside a cascade's file: 1 for each image that a draft answered, and 0 for the others
# A model that has only that output, as bytes, since onnx is slow to import. Protocol buffers merge when joined.
DRAFTED_OUTPUT = b": b\x1e\n\x07drafted\x12\x13\n\x11\x08\x01\x12\r\n\x07\x12\x05batch\n\x02\x08\x01"


class Runtime:
    """A target's files, opened. Any number of threads may call it at once."""

    name: str
    fixed_batch: int | None = None  # if each call must have just so many images

    def outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        """The model's own and, if it has a draft, a column that is true where the draft accepted the image."""
        raise NotImplementedError

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self.route(pixels)[0]

    def route(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and whether a draft accepted each image."""
        if (size := self.fixed_batch) and len(pixels) != size:
            padded = pixels[np.arange(len(pixels) + -len(pixels) % size) % len(pixels)]
            rows, drafted = zip(*map(self.route, np.split(padded, len(padded) // size)), strict=True)
            return np.concatenate(rows)[: len(pixels)], np.concatenate(drafted)[: len(pixels)]
        outputs, *flags = self.outputs(pixels)
        return outputs, flags[0][:, 0] > 0 if flags else np.zeros(len(pixels), bool)


class Session(Runtime):
    name = "ONNX Runtime"

    def __init__(
        self,
        model: bytes | Path,
        threads: int | None = None,
        cascade: bool = False,
        workers: int = 1,
        provider: tuple[str, dict[str, Any]] | None = None,
    ) -> None:
        """The threads are shared among `workers` calls at a time."""
        options = onnxruntime.SessionOptions()
        if isinstance(model, bytes):
            if data := onnx_files(model).get(ONNX_DATA):
                options.add_external_initializers_from_files_in_memory([ONNX_DATA], [data], [len(data)])
            model = model + DRAFTED_OUTPUT if cascade else model
        options.intra_op_num_threads = (threads or default_threads()) // workers
        options.log_severity_level = 4  # what it would log as an error, it also raises
        # Threads that spin between calls would take the cores from decoding, or from the model timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(model, options, providers=[provider or "CPUExecutionProvider"])
        if provider and provider[0] not in self._session.get_providers():  # it would go on, on the CPU
            raise TersaError(f"ONNX Runtime could not start its {provider[0]}. Check its versions of CUDA and cuDNN.")
        # The session keeps the whole file, only to start again with another provider if this one fails.
        self._session.disable_fallback()
        self._session._model_bytes = None
        trim_heap()  # loading frees as much again as the model holds
        first = self._session.get_inputs()[0]
        self._input, batch = first.name, first.shape[0]
        self.fixed_batch = batch if isinstance(batch, int) and batch > 0 else None

    def outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {self._input: pixels})


class Signed(Runtime):
    """A file with a signature of its own, behind Tersa's usual one. `shape` is that of one image's output."""

    def __init__(self, runtime: Runtime, signature: Signature, shape: tuple[int, ...] | None = None) -> None:
        self.runtime, self.name, self.signature, self.shape = runtime, runtime.name, signature, shape

    def route(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs, drafted = self.runtime.route(self.signature.fed(pixels))
        return (outputs.reshape(-1, *self.shape) if self.shape else outputs).astype(np.float32), drafted
