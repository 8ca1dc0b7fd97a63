"""Turns a candidate into something that runs. `vit_backends.py` and `traced.py` have one for each kind of model."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from tersa.deploy.computation import Computation
from tersa.deploy.folder import DEFAULT_TARGET, MANIFEST, Files, Precision, manifest_bytes
from tersa.deploy.modules import RuntimeModule
from tersa.deploy.session import Runtime
from tersa.deploy.targets import find_target
from tersa.deploy.targets.base import Target
from tersa.jobs.footprint import resident_mb
from tersa.jobs.speedup.sample import Part
from tersa.models.any_spec import AnySpec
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
    def __init__(self, threads: int | None, target: Target | None = None) -> None:
        self.threads, self.target = threads, target or find_target()
        self.name, self.low_precision = self.target.runtime, self.target.low_precision

    @property
    def exact(self) -> Plan:
        """The original, up to rounding."""
        return Plan("fp32")

    @property
    def baseline(self) -> Plan:
        """That every candidate is timed against."""
        return self.exact

    def key(self, step: str) -> str:
        """For the store, of a step whose result depends on the target."""
        return step if self.target.name == DEFAULT_TARGET else f"{self.target.name} {step}"

    def compiled(self, spec: AnySpec, computation: Computation, precision: Precision) -> tuple[RuntimeModule, Files]:
        files = self.target.build(computation, precision)
        return RuntimeModule(spec, self.target.open(files, self.threads, bool(computation.draft))), files

    def run(self, computation: Computation) -> Runtime:
        """Any float32 in it stays so."""
        return self.target.open(self.target.build(computation, "fp32"), self.threads)

    def build(self, plan: Plan) -> nn.Module:
        return self.ship(plan)[0]

    def ship(self, plan: Plan) -> tuple[nn.Module, Files]:
        """The model as it is served, and its target's files."""
        raise NotImplementedError

    def to_save(self, plan: Plan, shipped: nn.Module) -> nn.Module:
        """The module whose spec and weights go beside those files."""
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

    def memory_mb(self, shipped: Any, plan: Plan, files: Files, batch: int) -> float | None:
        """What a process that serves the model holds, where that can be measured."""
        if self.threads is None or self.target.device != "cpu":
            return None
        with tempfile.TemporaryDirectory() as folder:
            manifest = manifest_bytes(shipped.spec, self.target.name, plan.precision, batch, files)
            for name, content in (files | {MANIFEST: manifest}).items():
                Path(folder, name).write_bytes(content)
            return resident_mb(folder, batch, "cpu", self.threads)
