"""OpenVINO on a CPU: its own format, with static int8. A cascade's stages are branches inside the one model."""

import sys
import tempfile
import threading
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tersa.deploy.folder import INPUT, ONNX, Files, Precision, onnx_files
from tersa.deploy.session import Runtime
from tersa.deploy.targets.base import Target
from tersa.errors import TersaError
from tersa.resources import default_threads, trim_heap

if TYPE_CHECKING:
    from tersa.deploy.computation import Computation

OPENVINO_XML, OPENVINO_BIN = "openvino_model.xml", "openvino_model.bin"
# On some CPUs it would take bfloat16 for the layers between, and answers would differ from machine to machine.
SETTINGS = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}


def _library() -> Any:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it reports usage unless this fails
    try:
        return import_module("openvino")
    except ImportError as error:
        raise TersaError("The target openvino needs OpenVINO. Run: pip install 'tersa[openvino]'") from error


class OpenVino(Target):
    name, runtime = "openvino", "OpenVINO"
    files = OPENVINO_XML, OPENVINO_BIN

    def prepare(self, device: str | None) -> str:
        _library()
        return super().prepare(device)

    def version(self) -> str:
        return _library().get_version()

    def needs(self, cascade: bool) -> tuple[str, ...]:
        return self.files

    def build(self, computation: "Computation", precision: Precision) -> Files:
        from tersa.deploy.plain import PlainGraph

        openvino, graph = _library(), PlainGraph()
        graph.weights_by_row = True  # or it would transpose them on every call
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in onnx_files(computation.for_one_image(graph)).items():
                Path(scratch, name).write_bytes(content)
            try:
                model = openvino.Core().read_model(Path(scratch, ONNX))
            except Exception as error:  # each of its front ends has an error of its own
                raise _refused(error) from error
            openvino.save_model(model, Path(scratch, OPENVINO_XML), compress_to_fp16=False)
            return {name: Path(scratch, name).read_bytes() for name in self.files}

    def open(self, files: Files, threads: int | None, cascade: bool = False, workers: int = 1) -> Runtime:
        return OpenVinoSession(files, threads or default_threads(), workers)

    def recipe(self, folder: str, cascade: bool, input_name: str = INPUT) -> str:
        return f"""import sys

sys.modules["openvino_telemetry"] = None  # or it reports usage
import openvino

settings = {SETTINGS}
model = openvino.compile_model({f"{folder}/{OPENVINO_XML}"!r}, "CPU", settings)
outputs = model(pixels)[0]"""


class OpenVinoSession(Runtime):
    name, fixed_batch = OpenVino.runtime, 1

    def __init__(self, files: Files, threads: int, workers: int) -> None:
        core, self._local = _library().Core(), threading.local()
        settings = SETTINGS | {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": workers, "ENABLE_CPU_PINNING": False}
        try:
            self.model = core.compile_model(core.read_model(files[OPENVINO_XML], files[OPENVINO_BIN]), "CPU", settings)
        except RuntimeError as error:
            raise _refused(error) from error
        trim_heap()

    def outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        if not hasattr(self._local, "request"):  # one serves only one thread at a time
            self._local.request = self.model.create_infer_request()
        return list(self._local.request.infer(pixels, share_inputs=pixels.flags.writeable).to_tuple())


def _refused(error: Exception) -> TersaError:
    cause = str(error).strip().rpartition("\n")[2].lstrip("- ")  # the lines before it are a trace
    return TersaError(f"OpenVINO cannot run this model ({cause[:300]}). Upgrade it, or use --target onnxruntime.")
