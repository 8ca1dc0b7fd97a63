"""Runs the user's model as its own library does, on a CPU or a GPU."""

import copy
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from tersa.adapt.source import FunctionModule, Original, inference, training_parts
from tersa.models.devices import as_run
from tersa.models.spec import Run

CPU_BATCH, GPU_BATCH = 4, 32


def original_run(source: Original, device: torch.device) -> Run:
    """The model as its own library runs it, in all of float32's bits."""
    module = source.module if device.type == "cpu" else copy.deepcopy(source.module).to(device)
    training = training_parts(module)

    def forward(pixels: Tensor) -> Tensor:
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if pixels.is_cuda else nullcontext()
        with inference(module, training), exact:
            return source.forward(module, pixels)

    return as_run(forward, device)


def original_batch(device: torch.device) -> int:
    """Returns the batch size at which the original runs."""
    return CPU_BATCH if device.type == "cpu" else GPU_BATCH


class CompiledOriginal:
    """What a model for a GPU has to beat: the original under `torch.compile`, in half precision."""

    def __init__(self, source: Original, device: torch.device) -> None:
        module = FunctionModule(copy.deepcopy(source.module), source.forward).eval().to(device, torch.float16)
        self.model, self.device = torch.compile(module, mode="reduce-overhead", dynamic=False), device

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self.with_input(pixels)().float().cpu().numpy()

    def with_input(self, pixels: np.ndarray) -> Callable[[], Tensor]:
        @torch.no_grad()
        def run() -> Tensor:
            outputs = self.model(resident)
            torch.get_device_module(self.device).synchronize(self.device)
            return outputs

        resident = torch.from_numpy(pixels).to(self.device, torch.float16)
        for _ in range(3):  # it compiles, warms up and records its graph
            run()
        return run
