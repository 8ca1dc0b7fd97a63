"""ONNX Runtime on a CPU: one file, with dynamic int8 and the newest operators."""

from typing import TYPE_CHECKING

from tersa.deploy.folder import INPUT, ONNX, Files, Precision, onnx_files, onnx_model
from tersa.deploy.session import Runtime, Session
from tersa.deploy.targets.base import IMPORT_ONNX_RUNTIME, Target

if TYPE_CHECKING:
    from tersa.deploy.computation import Computation


class OnnxRuntime(Target):
    name, runtime, static_int8 = "onnxruntime", "ONNX Runtime", False

    def build(self, computation: "Computation", precision: Precision) -> Files:
        return onnx_files(computation.onnx())

    def open(self, files: Files, threads: int | None, cascade: bool = False, workers: int = 1) -> Runtime:
        return Session(onnx_model(files), threads, cascade, workers)

    def recipe(self, folder: str, cascade: bool, input_name: str = INPUT) -> str:
        return f"""{IMPORT_ONNX_RUNTIME}
session = onnxruntime.InferenceSession({f"{folder}/{ONNX}"!r})
outputs = session.run(None, {{{input_name!r}: pixels}})[0]"""
