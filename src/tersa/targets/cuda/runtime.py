"""Stages that PyTorch runs on a device, a batch at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tersa.adapt.source import sharing_weights
from tersa.models.build import AnyModel
from tersa.models.cascade import Cascade, Stage, Whole, routed
from tersa.models.devices import TorchRun
from tersa.models.draft import ACTIVATIONS
from tersa.models.low_precision import halved
from tersa.models.networks.base import Network
from tersa.models.outputs import OutputActivation
from tersa.models.runtime import Runtime
from tersa.targets.cuda.graphs import Bucketed
from tersa.targets.cuda.stages import open_stages

FULL_BATCH, FULL_BATCH_PIXELS = 256, 256 * 224 * 224  # more at a time would take more memory, and gain next to nothing


def full_batch(size: Sequence[int]) -> int:
    """How many images of this height and width run at a time. It is a power of two."""
    return 1 << (int(np.clip(FULL_BATCH_PIXELS // math.prod(size), 1, FULL_BATCH)).bit_length() - 1)


def _converting(stage: Stage, dtype: torch.dtype, pixels: Tensor) -> tuple[Tensor, ...]:
    return stage(pixels.to(dtype))


@dataclass(eq=False)
class TorchRuntime(Runtime):
    stages: Sequence[Stage]
    drafts: int  # how many of the first stages are drafts
    device: torch.device
    dtype: torch.dtype  # of the first stage
    activation: OutputActivation | None = None
    name: str = "PyTorch"

    @classmethod
    def of_model(cls, model: AnyModel | Cascade, device: torch.device, half: bool = False) -> Self:
        """A copy that is not compiled. On a GPU, a ViT or a cascade runs in CUDA graphs."""
        model, dtype = sharing_weights(model).eval(), torch.float16 if half else torch.float32
        model = (halved(model) if half else model).to(device)
        stages = model.stages() if isinstance(model, Cascade) else [Whole(model)]
        drafts = len(model.drafts) if isinstance(model, Cascade) else 0
        if device.type == "cuda" and not isinstance(model, Network):
            return cls([Bucketed(one, dtype, device) for one in stages], drafts, device, dtype, name="CUDA graph")
        name = f"PyTorch fp{torch.finfo(dtype).bits}"
        return cls([partial(_converting, one, dtype) for one in stages], drafts, device, dtype, name=name)

    @classmethod
    @torch.inference_mode(False)  # the weights must serve calls in any mode
    def of_files(cls, described: bytes, weights: bytes, device: torch.device, accelerated: bool) -> Self:
        """Unless it is `accelerated`, every stage runs in float32, and none is compiled."""
        whole, modules = open_stages(described, weights, device, accelerated)
        stages = list[Stage]()
        for spec, module in zip(whole.stages, modules, strict=True):
            stage: Stage = module
            if spec.precision != "fp32":  # float32 is only the reference, and for the odd close call
                from tersa.targets.cuda.compilation import compiled  # the compiler takes seconds to import

                stage = compiled(module, torch.zeros(2, *whole.preprocess.shape, dtype=spec.dtype, device=device))
            stages.append(Bucketed(stage, spec.dtype, device))
        return cls(stages, whole.drafts, device, whole.stages[0].dtype, whole.activation)

    @torch.no_grad()
    def answers(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, on the device, and whether a draft accepted each image, on the CPU."""
        parts = [routed(self.stages, some.to(self.device)) for some in pixels.split(full_batch(pixels.shape[2:]))]
        outputs, unsure = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        return ACTIVATIONS[self.activation](outputs), unsure < self.drafts

    def outputs(self, pixels: np.ndarray | Tensor) -> list[np.ndarray]:
        outputs, drafted = self.answers(torch.as_tensor(pixels))
        return [outputs.cpu().numpy(), drafted.numpy()[:, None]]

    def with_input(self, pixels: np.ndarray) -> Callable[[], object]:
        return TorchRun(lambda x: self.answers(x)[0], self.device, self.dtype).with_input(pixels)
