"""Turns a candidate into something that runs, on the CPU or on a GPU."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from tersa.deploy.export import export
from tersa.deploy.export_cascade import export_cascade
from tersa.deploy.folder import MANIFEST, ONNX, Precision, manifest_bytes
from tersa.deploy.int8 import Int8Linear, quantize
from tersa.deploy.modules import DeviceModule, OnnxModule
from tersa.jobs.footprint import resident_mb
from tersa.jobs.speedup.sample import Part
from tersa.models.cascade import Cascade, Draft
from tersa.models.spec import Reduction
from tersa.models.vit import ViT

CALIBRATION_IMAGES = 24


@dataclass(frozen=True, eq=False)
class Int8Draft:
    model: Draft
    int8: dict[str, Int8Linear]  # its trunk's


@dataclass(frozen=True)
class Plan:
    precision: Precision
    reduction: Reduction
    draft: Int8Draft | None = None  # with one, the other fields describe the fallback

    @property
    def without_draft(self) -> "Plan":
        return Plan(self.precision, self.reduction)


class Backend:
    name: str
    low_precision: Precision

    def __init__(self, vit: ViT) -> None:
        self.vit = vit

    def model(self, plan: Plan) -> ViT | Cascade:
        """In float32."""
        vit = self.vit.reduced(plan.reduction)
        return Cascade(plan.draft.model, vit) if plan.draft else vit

    def build(self, plan: Plan) -> nn.Module:
        return self.ship(plan)[0]

    def ship(self, plan: Plan) -> tuple[nn.Module, bytes]:
        """The model as `tersa.load` will run it, and its model.onnx."""
        raise NotImplementedError

    def memory_mb(self, plan: Plan, onnx: bytes, batch: int) -> float | None:
        """What a process that serves the model holds, where that can be measured."""
        return None


class OnnxBackend(Backend):
    name = "ONNX Runtime"
    low_precision = "int8"

    def __init__(self, vit: ViT, images: Part, threads: int) -> None:
        super().__init__(vit)
        self.images, self.threads = images[:CALIBRATION_IMAGES], threads

    @cached_property
    def int8(self) -> dict[str, Int8Linear]:
        return quantize(self.vit, map(torch.from_numpy, self.images.batches(2, "Calibrating")))

    def ship(self, plan: Plan) -> tuple[nn.Module, bytes]:
        vit, int8 = self.vit.reduced(plan.reduction), self.int8 if plan.precision == "int8" else None
        if plan.draft:
            cascade = Cascade(plan.draft.model, vit)
            spec, onnx = cascade.spec, export_cascade(cascade, plan.draft.int8, int8)
        else:
            spec, onnx = vit.spec, export(vit, int8)
        return OnnxModule(spec, onnx, self.threads), onnx

    def memory_mb(self, plan: Plan, onnx: bytes, batch: int) -> float | None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, ONNX).write_bytes(onnx)
            Path(folder, MANIFEST).write_bytes(
                manifest_bytes(self.model(plan).spec, plan.precision, batch, {ONNX: onnx})
            )
            return resident_mb(folder, batch, "cpu", self.threads)


class CudaBackend(Backend):
    name = "CUDA graph"
    low_precision = "fp16"

    def __init__(self, vit: ViT, device: torch.device) -> None:
        super().__init__(vit)
        self.device = device

    def build(self, plan: Plan) -> nn.Module:
        return DeviceModule(self.model(plan), self.device, plan.precision)

    def ship(self, plan: Plan) -> tuple[nn.Module, bytes]:
        return self.build(plan), export(self.vit.reduced(plan.reduction))
