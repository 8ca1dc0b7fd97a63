"""Deployed models as torch modules: pixels in, one float32 tensor out."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from tersa.deploy.cuda_graphs import CudaGraphs
from tersa.models.any_spec import AnySpec
from tersa.models.build import AnyModel
from tersa.models.cascade import Cascade
from tersa.models.runtime import Precision, Runtime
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
