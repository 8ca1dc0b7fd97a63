"""ONNX Runtime on a CPU: one file, with dynamic int8 and the newest operators."""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import onnxruntime

from tersa.graph.files import INPUT, ONNX, ONNX_DATA, Files, onnx_files, onnx_model
from tersa.graph.session import Session
from tersa.models.runtime import Runtime
from tersa.targets.base import Target

if TYPE_CHECKING:
    from tersa.targets.design import Design

IMPORT_ONNX_RUNTIME = """import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or it reports usage
import onnxruntime

onnxruntime.disable_telemetry_events()"""


class OnnxRuntime(Target):
    name, runtime, static_int8 = "onnxruntime", "ONNX Runtime", False
    files: ClassVar[tuple[str, ...]] = ONNX, ONNX_DATA

    def version(self) -> str:
        return onnxruntime.__version__

    def needs(self, cascade: bool) -> tuple[str, ...]:
        return (ONNX,)

    def build(self, design: "Design") -> Files:
        from tersa.targets.routing import file_for_any_batch

        return onnx_files(file_for_any_batch(design))

    def open(self, files: Files, threads: int | None, cascade: bool = False, workers: int = 1) -> Runtime:
        return Session(onnx_model(files), threads, cascade, workers)

    def opens_in_place(self, cascade: bool) -> bool:
        return self.branches or not cascade

    def open_in_place(self, folder: Path, threads: int | None, workers: int) -> Runtime:
        return Session(folder / ONNX, threads, workers=workers)

    def recipe(self, folder: str, cascade: bool, input_name: str = INPUT) -> str:
        return f"""{IMPORT_ONNX_RUNTIME}
session = onnxruntime.InferenceSession({f"{folder}/{ONNX}"!r})
outputs = session.run(None, {{{input_name!r}: pixels}})[0]"""
