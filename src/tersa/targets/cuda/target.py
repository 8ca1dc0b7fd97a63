"""The target `cuda`: compiled stages in CUDA graphs, in float16 or FP8."""

from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np

from tersa.data.fast_decoding import DeviceDecoding, FastDecoding
from tersa.errors import TersaError
from tersa.graph.files import INPUT, Files
from tersa.models.runtime import Runtime
from tersa.models.spec import Run
from tersa.targets.base import VIT_LEVERS, Target

if TYPE_CHECKING:
    from torch import nn

    from tersa.adapt.source import Original
    from tersa.models.build import AnyModel
    from tersa.targets.design import Design

STAGES, STAGE_WEIGHTS = "stages.json", "stages.safetensors"


class Cuda(Target):
    name, runtime, made_for, files = "cuda", "PyTorch", "cuda", (STAGES, STAGE_WEIGHTS)
    levers = "tersa.levers.float16:Float16", "tersa.levers.float8:Float8", *VIT_LEVERS
    rounding, packages = "float16", ("safetensors", "timm", "torch", "torchvision", "wrapt")
    takes_traced, gathers, rounds_the_baseline = False, True, True
    prepared = False  # until then, a saved folder opens on the CPU, in float32

    def usual_device(self) -> str:
        import torch

        return "cuda" if torch.cuda.is_available() else "cpu"

    def prepare(self, device: str | None) -> str:
        self.device, self.prepared = find_gpu(device), True
        return super().prepare(device)

    def decoding(self) -> FastDecoding:
        return DeviceDecoding(self.device)

    def version(self) -> str:
        return version("torch")

    def baselines(self, original: "Original", own: "AnyModel | None", pixels: np.ndarray) -> dict[str, Run]:
        import torch

        from tersa.targets.cuda.baselines import half_forms

        return half_forms(original, own, pixels, torch.device(self.device))

    def build(self, design: "Design") -> Files:
        from tersa.targets.cuda.stages import stage_files

        return dict(zip(self.files, stage_files(design), strict=True))

    def open(self, files: Files, threads: int | None, cascade: bool = False, workers: int = 1) -> Runtime:
        import torch

        from tersa.targets.cuda.runtime import TorchRuntime

        return TorchRuntime.of_files(files[STAGES], files[STAGE_WEIGHTS], torch.device(self.device), self.prepared)

    def modules(self, files: Files) -> list["nn.Module"]:
        import torch

        from tersa.targets.cuda.stages import open_stages

        return open_stages(files[STAGES], files[STAGE_WEIGHTS], torch.device(self.device), self.prepared)[1]

    def recipe(self, folder: str, cascade: bool, input_name: str = INPUT) -> str:
        return f"""import tersa
import torch

model = tersa.load({folder!r})
outputs = model(torch.as_tensor(pixels))"""


def find_gpu(device: str | None) -> str:
    """The one that --device names, or else the first."""
    import torch

    from tersa.models.devices import find_device

    if not torch.cuda.is_available():
        raise TersaError("The target cuda needs an NVIDIA GPU, and PyTorch sees none. Check its build and the driver.")
    return str(find_device("cuda" if device in (None, "cpu") else device))
