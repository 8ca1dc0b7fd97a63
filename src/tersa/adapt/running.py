"""Runs the user's model as its own library does, on a CPU or a GPU."""

import copy
from contextlib import nullcontext

import torch
from torch import Tensor

from tersa.adapt.source import Original, inference, training_parts
from tersa.models.devices import TorchRun, without_tf32

CPU_BATCH, GPU_BATCH = 4, 32


def original_run(source: Original, device: torch.device) -> TorchRun:
    """The model as its own library runs it, in all of float32's bits."""
    module = source.module if device.type == "cpu" else copy.deepcopy(source.module).to(device)
    training = training_parts(module)

    def forward(pixels: Tensor) -> Tensor:
        with inference(module, training), without_tf32() if pixels.is_cuda else nullcontext():
            return source.forward(module, pixels)

    return TorchRun(forward, device)


def original_batch(device: torch.device) -> int:
    """Returns the batch size at which the original runs."""
    return CPU_BATCH if device.type == "cpu" else GPU_BATCH
