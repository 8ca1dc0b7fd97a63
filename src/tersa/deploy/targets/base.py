"""What `speedup` and a saved folder ask of a target."""

from typing import TYPE_CHECKING, ClassVar

from tersa.deploy.folder import ONNX, ONNX_DATA, Files, Precision
from tersa.deploy.session import Runtime
from tersa.errors import TersaError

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
    device = "cpu"  # that `open` runs on

    def prepare(self, device: str) -> str:
        """Raises unless the runtime is here. From the user's --device, it returns the one to search on."""
        if device != "cpu":
            raise TersaError(f"The target {self.name} is made on the CPU, so leave out --device.")
        return device

    def needs(self, cascade: bool) -> tuple[str, ...]:
        """The files without which a folder is damaged."""
        return (ONNX,)

    def build(self, computation: "Computation", precision: Precision) -> Files:
        raise NotImplementedError

    def open(self, files: Files, threads: int | None, cascade: bool = False, lanes: int = 1) -> Runtime:
        """The threads are shared among so many calls at a time."""
        raise NotImplementedError

    def recipe(self, folder: str, cascade: bool) -> str:
        """Python that gets `outputs` from the `pixels` of one image, without Tersa."""
        raise NotImplementedError
