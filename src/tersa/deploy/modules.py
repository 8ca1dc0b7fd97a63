"""Deployed models as torch modules: pixels in, one float32 tensor out."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from tersa.deploy.folder import CONFIG, ONNX, WEIGHTS, Precision, damaged, read_file, read_manifest
from tersa.deploy.session import Session
from tersa.errors import TersaError
from tersa.models.build import AnyModel, from_weights
from tersa.models.networks.spec import AnySpec, exports
from tersa.models.spec import Run
from tersa.models.vit import ViT


class OnnxModule(nn.Module):
    """model.onnx, run by ONNX Runtime on the CPU. For inference only."""

    def __init__(self, spec: AnySpec, onnx: bytes, threads: int | None = None) -> None:
        super().__init__()
        self.spec, self.preprocess, self.labels = spec, spec.preprocess, spec.labels
        self.session = Session(onnx, threads)
        self.eval()

    def forward(self, pixel_values: Tensor) -> Tensor:
        self.preprocess.check_batch(pixel_values.shape)
        pixels = pixel_values.detach().to("cpu", torch.float32).contiguous().numpy()
        return torch.from_numpy(self.session(pixels)).to(pixel_values.device)


class DeviceModule(nn.Module):
    """A copy of a model on a device. On CUDA a ViT is recorded as a graph, once per batch size, then replayed."""

    def __init__(self, model: AnyModel, device: torch.device, precision: Precision) -> None:
        super().__init__()
        self.spec, self.preprocess, self.labels = model.spec, model.preprocess, model.labels
        self.device, self.dtype = device, torch.float16 if precision == "fp16" else torch.float32
        self.model = copy.deepcopy(model).to(device, self.dtype)
        self.replays = device.type == "cuda" and isinstance(model, ViT)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self.eval()

    @torch.no_grad()
    def forward(self, pixel_values: Tensor) -> Tensor:
        self.preprocess.check_batch(pixel_values.shape)
        pixels = pixel_values.to(self.device, self.dtype)
        if not self.replays:
            return self.model(pixels).to(pixel_values.device, torch.float32)
        with torch.cuda.device(pixels.device):
            if len(pixels) not in self.graphs:
                self.graphs[len(pixels)] = self._record(pixels.clone())
            graph, inputs, outputs = self.graphs[len(pixels)]
            inputs.copy_(pixels)
            graph.replay()
            return outputs.to(pixel_values.device, torch.float32, copy=True)

    def _record(self, inputs: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        # Libraries allocate on their first calls, which must happen before recording, and on a side stream.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                self.model(inputs)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = self.model(inputs)
        return graph, inputs, outputs


def load(
    folder: str | os.PathLike[str],
    *,
    device: str = "cpu",
    runtime: Literal["fastest", "torch"] = "fastest",
    threads: int | None = None,
) -> nn.Module:
    """A saved model, in eval mode, with `.preprocess` and `.labels`.

    By default it is the fast model: model.onnx on the CPU or, for a ViT on a GPU, a CUDA graph. With `runtime="torch"`
    it is an ordinary float32 module with the same token schedule, which can be trained and moved.

    A language model, or any whose attention was compressed, comes back as a transformers model.
    """
    if runtime not in ("fastest", "torch"):
        raise TersaError(f"There is no runtime named {runtime!r}. Choose 'fastest' or 'torch'.")
    path, target = Path(folder), find_device(device)
    if (path / CONFIG).exists():
        from tersa.deploy.language import load_transformers  # transformers takes seconds to import

        return load_transformers(path).to(target)
    manifest = read_manifest(path)
    if runtime == "fastest" and target.type == "cpu" and exports(manifest.spec):
        return OnnxModule(manifest.spec, read_file(path, manifest, ONNX), threads)
    weights = safetensors.torch.load(read_file(path, manifest, WEIGHTS))
    try:
        model = from_weights(manifest.spec, weights)
    except RuntimeError as error:
        raise damaged(path, "the weights do not fit the architecture in tersa.json") from error
    if runtime == "torch":
        return model.to(target)
    return DeviceModule(model, target, "fp32" if manifest.precision == "fp32" else "fp16")


def find_device(name: str) -> torch.device:
    kind, _, number = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (number or "0").isdecimal()):
        raise TersaError(f"The device {name!r} is not supported. Choose cpu, cuda or cuda:N.")
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise TersaError(
            f"PyTorch sees {torch.cuda.device_count()} CUDA devices, so there is no {name}. Use --device cpu."
        )
    return torch.device(name)


def as_run(forward: Callable[[Tensor], Tensor], device: torch.device | str = "cpu") -> Run:
    """Arrays in and out. Copying the result back also waits for a GPU, which the timer relies on."""

    def run(pixels: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return forward(torch.from_numpy(pixels).to(device)).cpu().numpy()

    return run


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
