"""OpenVINO on a CPU: its own format, with static int8. A cascade's stages are branches inside the one model."""

import sys
import tempfile
import threading
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tersa.errors import TersaError
from tersa.graph.files import INPUT, ONNX, SCORES, Files, onnx_files
from tersa.models.any_spec import signature_of
from tersa.models.runtime import FileRuntime, Runtime
from tersa.resources import default_threads, trim_heap
from tersa.targets.base import Target

if TYPE_CHECKING:
    from onnx_ir import Graph

    from tersa.targets.design import Design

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
    files, packages = (OPENVINO_XML, OPENVINO_BIN), ("openvino",)

    def prepare(self, device: str | None) -> str:
        _library()
        return super().prepare(device)

    def version(self) -> str:
        return _library().get_version()

    def build(self, design: "Design") -> Files:
        from tersa.targets.routing import graph_for_one_image, plain_file

        openvino, graph = _library(), graph_for_one_image(design)
        _store_weights_by_row(graph)
        _keep_reduced_axes(graph)
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in onnx_files(plain_file(graph, design)).items():
                Path(scratch, name).write_bytes(content)
            try:
                model = openvino.Core().read_model(Path(scratch, ONNX))
            except Exception as error:  # each of its front ends has an error of its own
                raise _refused(error) from error
            if (signature := signature_of(design.spec)) and signature.argmax:
                model.add_outputs(SCORES)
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


class OpenVinoSession(FileRuntime):
    name, fixed_batch = OpenVino.runtime, 1

    def __init__(self, files: Files, threads: int, workers: int) -> None:
        core, self._local = _library().Core(), threading.local()
        settings = SETTINGS | {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": workers, "ENABLE_CPU_PINNING": False}
        try:
            self.model = core.compile_model(core.read_model(files[OPENVINO_XML], files[OPENVINO_BIN]), "CPU", settings)
        except RuntimeError as error:
            raise _refused(error) from error
        self.has_argmax = SCORES in self.model.outputs[-1].get_names()
        trim_heap()

    def every_output(self, pixels: np.ndarray) -> list[np.ndarray]:
        if not hasattr(self._local, "request"):  # one serves only one thread at a time
            self._local.request = self.model.create_infer_request()
        return list(self._local.request.infer(pixels, share_inputs=pixels.flags.writeable).to_tuple())


def _store_weights_by_row(graph: "Graph") -> None:
    """As (out, in), or OpenVINO would transpose a linear layer's int8 weights on every call."""
    from tersa.graph.nodes import array, is_constant, options
    from tersa.graph.writer import Writer, replace_value

    for node in [node for node in graph.all_nodes() if node.op_type == "DequantizeLinear"]:
        levels, *others = node.inputs
        if is_constant(levels) and array(levels).ndim == 2 and options(node).get("axis") == 1:
            op = Writer.before(node).op
            by_row = op("DequantizeLinear", array(levels).T, *others, axis=0)
            replace_value(node.outputs[0], op("Transpose", by_row, perm=[1, 0]))


def _keep_reduced_axes(graph: "Graph") -> None:
    """A Squeeze then drops them. If a reduction does, OpenVINO 2026.5 fuses the next quantiser on the wrong axis."""
    from tersa.graph.nodes import array, is_constant, options
    from tersa.graph.writer import Writer, replace_value

    for node in [node for node in graph.all_nodes() if node.op_type.startswith("Reduce") and len(node.inputs) == 2]:
        x, axes = node.inputs
        if options(node).get("keepdims") == 0 and is_constant(axes) and array(axes).size:
            op = Writer.before(node).op
            kept = op(node.op_type, x, axes, **options(node) | {"keepdims": 1})
            replace_value(node.outputs[0], op("Squeeze", kept, axes))


def _refused(error: Exception) -> TersaError:
    cause = str(error).strip().rpartition("\n")[2].lstrip("- ")  # the lines before it are a trace
    return TersaError(f"OpenVINO cannot run this model ({cause[:300]}). Upgrade it, or use --target onnxruntime.")
