"""What `speedup` and a saved folder ask of a target."""

from typing import TYPE_CHECKING, ClassVar

import onnxruntime

from tersa.deploy.folder import INPUT, ONNX, ONNX_DATA, Files, Precision
from tersa.deploy.session import Runtime

if TYPE_CHECKING:
    from tersa.deploy.computation import Computation

IMPORT_ONNX_RUNTIME = """import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or it reports usage
import onnxruntime

onnxruntime.disable_telemetry_events()"""


class Target:
    name: ClassVar[str]  # for --target
    runtime: ClassVar[str]  # in reports
    files: ClassVar[tuple[str, ...]] = ONNX, ONNX_DATA  # all that it may write
    low_precision: ClassVar[Precision] = "int8"
    static_int8: ClassVar[bool] = True  # whether the ranges of activations must be fixed beforehand
    branches: ClassVar[bool] = True  # whether a file can hold a cascade of any length, and not only one draft
    cascades: ClassVar[bool] = True  # whether it serves one image at a time well enough for a cascade to pay
    device = "cpu"  # that `open` runs on

    def prepare(self, device: str | None) -> str:
        """Raises unless the runtime is here. From the user's --device, it returns where PyTorch works."""
        return device or self.device

    def version(self) -> str:
        """Returns the runtime's version."""
        return onnxruntime.__version__

    def needs(self, cascade: bool) -> tuple[str, ...]:
        """The files without which a folder is damaged."""
        return (ONNX,)

    def build(self, computation: "Computation", precision: Precision) -> Files:
        raise NotImplementedError

    def open(self, files: Files, threads: int | None, cascade: bool = False, workers: int = 1) -> Runtime:
        """The threads are shared among so many calls at a time."""
        raise NotImplementedError

    def recipe(self, folder: str, cascade: bool, input_name: str = INPUT) -> str:
        """Python that gets `outputs` from the `pixels` of one image, without Tersa."""
        raise NotImplementedError
