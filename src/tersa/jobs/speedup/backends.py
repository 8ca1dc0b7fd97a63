"""Turns a candidate into something that runs, on the CPU or on a GPU."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from tersa.deploy.export import export
from tersa.deploy.folder import Precision
from tersa.deploy.int8 import quantize
from tersa.deploy.modules import DeviceModule, OnnxModule
from tersa.jobs.speedup.sample import Part
from tersa.models.spec import Reduction
from tersa.models.vit import ViT

CALIBRATION_IMAGES = 24


@dataclass(frozen=True)
class Plan:
    precision: Precision
    reduction: Reduction


class Backend(Protocol):
    name: str
    low_precision: Precision
    vit: ViT

    def build(self, plan: Plan) -> nn.Module: ...

    def ship(self, plan: Plan) -> tuple[nn.Module, bytes]:
        """The model as `tersa.load` will run it, and its model.onnx."""


class OnnxBackend:
    name = "ONNX Runtime"
    low_precision: Precision = "int8"

    def __init__(self, vit: ViT, images: Part, threads: int) -> None:
        self.vit, self.threads = vit, threads
        self.int8 = quantize(
            vit, [torch.from_numpy(batch) for batch in images[:CALIBRATION_IMAGES].batches(2, "Calibrating")]
        )

    def build(self, plan: Plan) -> nn.Module:
        return self.ship(plan)[0]

    def ship(self, plan: Plan) -> tuple[nn.Module, bytes]:
        vit = self.vit.reduced(plan.reduction)
        onnx = export(vit, self.int8 if plan.precision == "int8" else None)
        return OnnxModule(vit.spec, onnx, self.threads), onnx


class CudaBackend:
    name = "CUDA graph"
    low_precision: Precision = "fp16"

    def __init__(self, vit: ViT, device: torch.device) -> None:
        self.vit, self.device = vit, device

    def build(self, plan: Plan) -> nn.Module:
        return DeviceModule(self.vit.reduced(plan.reduction), self.device, plan.precision)

    def ship(self, plan: Plan) -> tuple[nn.Module, bytes]:
        return self.build(plan), export(self.vit.reduced(plan.reduction))
