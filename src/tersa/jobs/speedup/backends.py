"""Turns a candidate into something that runs, on the CPU or on a GPU."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from tersa.deploy.export import export
from tersa.deploy.folder import Precision
from tersa.deploy.int8 import Int8Linear, quantize
from tersa.deploy.modules import DeviceModule, OnnxModule
from tersa.jobs.speedup.sample import Part
from tersa.models.spec import Reduction
from tersa.models.vit import ViT

CALIBRATION_IMAGES = 24


Weights = Literal["original", "narrowed", "distilled"]


@dataclass(frozen=True)
class Plan:
    precision: Precision
    reduction: Reduction
    weights: Weights = "original"


class Backend:
    name: str
    low_precision: Precision

    def __init__(self, vit: ViT) -> None:
        self.vit = vit
        self.weights: dict[Weights, ViT] = {"original": vit}

    def model(self, plan: Plan) -> ViT:
        """In float32."""
        return self.weights[plan.weights].reduced(plan.reduction)

    def build(self, plan: Plan) -> nn.Module:
        return self.ship(plan)[0]

    def ship(self, plan: Plan) -> tuple[nn.Module, bytes]:
        """The model as `tersa.load` will run it, and its model.onnx."""
        raise NotImplementedError


class OnnxBackend(Backend):
    name = "ONNX Runtime"
    low_precision = "int8"

    def __init__(self, vit: ViT, images: Part, threads: int) -> None:
        super().__init__(vit)
        self.images, self.threads = images[:CALIBRATION_IMAGES], threads
        self.int8: dict[Weights, dict[str, Int8Linear]] = {}

    def ship(self, plan: Plan) -> tuple[nn.Module, bytes]:
        if plan.precision == "int8" and plan.weights not in self.int8:
            batches = map(torch.from_numpy, self.images.batches(2, "Calibrating"))
            self.int8[plan.weights] = quantize(self.weights[plan.weights], batches)
        vit = self.model(plan)
        onnx = export(vit, self.int8[plan.weights] if plan.precision == "int8" else None)
        return OnnxModule(vit.spec, onnx, self.threads), onnx


class CudaBackend(Backend):
    name = "CUDA graph"
    low_precision = "fp16"

    def __init__(self, vit: ViT, device: torch.device) -> None:
        super().__init__(vit)
        self.device = device

    def build(self, plan: Plan) -> nn.Module:
        return DeviceModule(self.model(plan), self.device, plan.precision)

    def ship(self, plan: Plan) -> tuple[nn.Module, bytes]:
        return self.build(plan), export(self.model(plan))
