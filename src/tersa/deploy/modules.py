"""Deployed models as torch modules: pixels in, one float32 tensor out."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from tersa.adapt.source import Original, inference
from tersa.deploy.devices import as_run
from tersa.deploy.folder import Precision
from tersa.deploy.session import Runtime
from tersa.models.any_spec import AnySpec
from tersa.models.build import AnyModel
from tersa.models.cascade import Cascade
from tersa.models.spec import Run
from tersa.models.vit import ViT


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
    """A copy of a model on a device. On CUDA a ViT is recorded as a graph, once per batch size, then replayed."""

    def __init__(self, model: AnyModel | Cascade, device: torch.device, precision: Precision) -> None:
        super().__init__()
        self.spec, self.preprocess, self.labels = model.spec, model.preprocess, model.labels
        self.device, self.dtype = device, torch.float16 if precision == "fp16" else torch.float32
        self.model = copy.deepcopy(model).to(device, self.dtype)
        self.replays = device.type == "cuda" and isinstance(model, ViT)
        self.runtime = "CUDA graph" if self.replays else "PyTorch fp32"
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

    @torch.no_grad()
    def route(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and whether a draft gave each row."""
        if not isinstance(self.model, Cascade):
            return self(torch.from_numpy(pixels)).numpy(), np.zeros(len(pixels), bool)
        logits, drafted = self.model.route(torch.from_numpy(pixels).to(self.device, self.dtype))
        return logits.float().cpu().numpy(), drafted.cpu().numpy()

    def _record(self, inputs: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        # Libraries allocate on their first calls, which must happen before recording, and on a side stream.
        side = torch.cuda.Stream(inputs.device)
        side.wait_stream(torch.cuda.current_stream(inputs.device))
        with torch.cuda.stream(side):
            for _ in range(3):
                self.model(inputs)
        torch.cuda.current_stream(inputs.device).wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # By default torch records on one stream of the first device that it used, and fails any other thread's call.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            outputs = self.model(inputs)
        return graph, inputs, outputs


def original_run(source: Original, device: torch.device) -> Run:
    """The model as its own library runs it."""
    module = source.module if device.type == "cpu" else copy.deepcopy(source.module).to(device)

    def forward(pixels: Tensor) -> Tensor:
        with inference(module):
            return source.forward(module, pixels)

    return as_run(forward, device)
