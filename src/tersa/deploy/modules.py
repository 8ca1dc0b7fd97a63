"""Deployed models as torch modules: pixels in, one float32 tensor out."""

import copy
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from tersa.adapt.source import FunctionModule, Original, inference, training_parts
from tersa.deploy.cuda_graphs import CudaGraphs
from tersa.deploy.folder import Precision
from tersa.deploy.session import Runtime
from tersa.models.any_spec import AnySpec
from tersa.models.build import AnyModel
from tersa.models.cascade import Cascade
from tersa.models.devices import as_run
from tersa.models.spec import Run
from tersa.models.vit import ViT

CPU_BATCH, GPU_BATCH = 4, 32


class RuntimeModule(nn.Module):
    """A target's files, in its runtime. For inference only."""

    def __init__(self, spec: AnySpec, session: Runtime) -> None:
        super().__init__()
        self.spec, self.preprocess, self.labels = spec, spec.preprocess, spec.labels
        self.session, self.runtime, self.route = session, session.name, session.route
        self.eval()

    def forward(self, pixel_values: Tensor) -> Tensor:
        self.preprocess.check_batch(pixel_values.shape)
        pixels = pixel_values.detach().to("cpu", torch.float32).contiguous().numpy()
        return torch.from_numpy(self.session(pixels)).to(pixel_values.device)


class DeviceModule(nn.Module):
    """A copy of a model on a device. On CUDA, a ViT runs as a graph."""

    def __init__(self, model: AnyModel | Cascade, device: torch.device, precision: Precision) -> None:
        super().__init__()
        self.spec, self.preprocess, self.labels = model.spec, model.preprocess, model.labels
        self.device, self.dtype = device, torch.float16 if precision == "fp16" else torch.float32
        self.model = copy.deepcopy(model).to(device, self.dtype)
        self.graphs = CudaGraphs(self.model) if device.type == "cuda" and isinstance(model, ViT) else None
        self.runtime = "CUDA graph" if self.graphs else "PyTorch fp32"
        self.eval()

    @torch.no_grad()
    def forward(self, pixel_values: Tensor) -> Tensor:
        self.preprocess.check_batch(pixel_values.shape)
        outputs = (self.graphs or self.model)(pixel_values.to(self.device, self.dtype))
        return outputs.to(pixel_values.device, torch.float32)

    @torch.no_grad()
    def route(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and whether a draft gave each row."""
        if not isinstance(self.model, Cascade):
            return self(torch.from_numpy(pixels)).numpy(), np.zeros(len(pixels), bool)
        logits, drafted = self.model.route(torch.from_numpy(pixels).to(self.device, self.dtype))
        return logits.float().cpu().numpy(), drafted.cpu().numpy()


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


def timed_original(source: Original, device: torch.device) -> Run:
    """What a model for this device has to beat. Like that model, it pays for no wrapper of ours."""
    if device.type != "cpu":
        return CompiledOriginal(source, device)
    return source.session or original_run(source, device)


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
