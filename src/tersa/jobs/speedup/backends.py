"""Turns a candidate into something that runs. `vit_backends.py` and `traced.py` have one for each kind of model."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from tersa.deploy.folder import MANIFEST, Precision, manifest_bytes, onnx_files
from tersa.jobs.footprint import resident_mb
from tersa.jobs.speedup.sample import Part
from tersa.models.spec import Reduction

CALIBRATION_IMAGES = 24
SHORTCUT, TOKEN_REDUCTION, DRAFT = "Last-block shortcut", "Token reduction", "Draft, mean over images"


@dataclass(frozen=True)
class Plan:
    precision: Precision
    reduction: Reduction = field(default_factory=Reduction)
    draft: Any = None  # with a `limit` on its doubt, and its `gmacs`; the other fields then describe the fallback
    layers: frozenset[int] = frozenset()  # of a traced model, those in int8

    @property
    def without_draft(self) -> "Plan":
        return replace(self, draft=None)


class Backend:
    name: str
    low_precision: Precision
    threads: int | None = None  # of a backend on the CPU
    exact: Plan  # the original, up to rounding
    baseline: Plan  # that every candidate is timed against

    def build(self, plan: Plan) -> nn.Module:
        return self.ship(plan)[0]

    def ship(self, plan: Plan) -> tuple[nn.Module, bytes]:
        """The model as `tersa.load` will run it, and its model.onnx."""
        raise NotImplementedError

    def to_save(self, plan: Plan, shipped: nn.Module) -> nn.Module:
        """The module whose spec and weights go beside model.onnx."""
        return shipped

    def check(self, plan: Plan, pixels: np.ndarray) -> None:
        """That the export, in float32, agrees with PyTorch, where that depends on the plan."""

    def levers(self, plan: Plan) -> dict[str, Plan]:
        """With no draft. Each adds to the one before, and the first changes only the runtime."""
        raise NotImplementedError

    def inapplicable(self) -> dict[str, str]:
        """The levers that this model cannot have, each with the reason."""
        raise NotImplementedError

    def described(self, plan: Plan) -> dict[str, Any]:
        """For the report. It has the `gmacs` with no draft."""
        raise NotImplementedError

    def token_pictures(self, plan: Plan, images: Part) -> list[dict[str, np.ndarray]]:
        """Per image, by caption."""
        return []

    def identity(self) -> Iterable[bytes | np.ndarray]:
        """All that the model's raw outputs depend on."""
        raise NotImplementedError

    def memory_mb(self, shipped: Any, plan: Plan, onnx: bytes, batch: int) -> float | None:
        """What a process that serves the model holds, where that can be measured."""
        if self.threads is None:
            return None
        with tempfile.TemporaryDirectory() as folder:
            files = onnx_files(onnx)
            for name, content in (
                files | {MANIFEST: manifest_bytes(shipped.spec, plan.precision, batch, files)}
            ).items():
                Path(folder, name).write_bytes(content)
            return resident_mb(folder, batch, "cpu", self.threads)
