"""The candidates of our ViT, on the CPU or on a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from tersa.deploy.checked_export import check_draft_export, check_export
from tersa.deploy.export import export, vit_computation
from tersa.deploy.export_cascade import cascade_computation
from tersa.deploy.folder import Files, onnx_files
from tersa.deploy.int8 import Int8Linear, quantize
from tersa.deploy.modules import DeviceModule
from tersa.deploy.targets.base import Target
from tersa.jobs.speedup.backends import CALIBRATION_IMAGES, SHORTCUT, TOKEN_REDUCTION, Backend, Plan
from tersa.jobs.speedup.sample import Part
from tersa.measure.operations import count_gmacs
from tersa.models.cascade import Cascade, Draft
from tersa.models.spec import Architecture, Reduction
from tersa.models.traced_spec import TracedSpec
from tersa.models.vit import ViT
from tersa.report.pictures import token_groups, token_picture

FEWEST_PATCHES = 4  # with fewer, there is nothing worth reducing
# Left out of a model's identity while they have their defaults, so that searches saved before them still resume.
LATER_SWITCHES = [*Architecture.model_fields][[*Architecture.model_fields].index("channels") :]


@dataclass(frozen=True, eq=False)
class Int8Draft:
    model: Draft
    int8: dict[str, Int8Linear]  # its trunk's

    @property
    def limit(self) -> float:
        return self.model.spec.limits.margin

    @property
    def gmacs(self) -> float:
        return count_gmacs(self.model.spec.trunk)


class ViTBackend(Backend):
    def __init__(self, vit: ViT, threads: int | None, target: Target | None = None) -> None:
        super().__init__(threads, target)
        self.vit = vit

    @property
    def exact(self) -> Plan:
        """No reduction, unless the weights were fitted to one."""
        return Plan("fp32", self.vit.spec.reduction if self.vit.spec.fitted else Reduction())

    @property
    def baseline(self) -> Plan:
        return replace(self.exact, precision=self.low_precision)

    def model(self, plan: Plan) -> ViT | Cascade:
        """In float32."""
        vit = self.vit.reduced(plan.reduction)
        return Cascade(plan.draft.model, vit) if plan.draft else vit

    def to_save(self, plan: Plan, shipped: nn.Module) -> nn.Module:
        return shipped if self.vit.spec.wrapper else self.model(plan)

    def check(self, plan: Plan, pixels: np.ndarray) -> None:
        vit = self.vit.reduced(plan.reduction)
        check_export(vit, self.run(vit_computation(vit)), pixels)
        if plan.draft:
            check_draft_export(plan.draft.model, pixels, self.run)

    def levers(self, plan: Plan) -> dict[str, Plan]:
        spec = self.vit.spec
        plain = spec.reduction if spec.fitted else Reduction(shortcut=False)
        levers = {self.name: Plan("fp32", plain)}
        if plan.precision != "fp32":
            levers[plan.precision] = Plan(plan.precision, plain)
        if SHORTCUT not in self.inapplicable():
            levers[SHORTCUT] = Plan(plan.precision, Reduction())
        if plan.reduction.schedule and not spec.fitted:
            levers[f"{TOKEN_REDUCTION} ({plan.reduction.reducer})"] = plan.without_draft
        return levers

    def inapplicable(self) -> dict[str, str]:
        arch, reasons = self.vit.spec.architecture, {}
        if self.vit.spec.fitted:
            return dict.fromkeys([SHORTCUT, TOKEN_REDUCTION], "The model keeps what it was trained with.")
        if not arch.tokens_read:
            reasons[SHORTCUT] = "The output depends on every token of the last block."
        if arch.depth == 1 or arch.patches < FEWEST_PATCHES:
            reasons[TOKEN_REDUCTION] = "The model has too few blocks or patches."
        return reasons

    def described(self, plan: Plan) -> dict[str, Any]:
        gmacs = count_gmacs(self.vit.spec.model_copy(update={"reduction": plan.reduction}))
        return {"gmacs": gmacs, "patches": self.vit.spec.architecture.patches}

    def token_pictures(self, plan: Plan, images: Part) -> list[dict[str, np.ndarray]]:
        arch, schedule = self.vit.spec.architecture, plan.reduction.schedule
        if not schedule or arch.image_size != images.preprocess.crop:
            return []
        stages = token_groups(self.vit.reduced(plan.reduction), images.batch(len(images)))
        captions = {
            f"{schedule[n - 1]} after block {n}": n for n in sorted({[*stages][len(stages) // 2], [*stages][-1]})
        }
        return [
            {"Input": picture}
            | {caption: token_picture(picture, stages[n][index], arch) for caption, n in captions.items()}
            for index, picture in enumerate(images.pictures)
        ]

    def identity(self) -> Iterator[bytes | np.ndarray]:
        """The saved work is raw outputs, which no task changes. The pixel range shows in the images' digest."""
        spec = self.vit.spec
        unused = {
            name
            for name in LATER_SWITCHES
            if getattr(spec.architecture, name) == Architecture.model_fields[name].default
        }
        excluded: Any = {
            "task": True,
            "architecture": unused,
            "preprocess": {"pixel_range", *(["bgr"] * (not spec.preprocess.bgr))},
        }
        yield spec.model_dump_json(exclude=excluded).encode()
        yield from (weight.contiguous().numpy() for weight in self.vit.state_dict().values())
        for step in filter(None, [spec.wrapper.before, spec.wrapper.after] if spec.wrapper else []):
            yield from step.traced.identity()


class TargetBackend(ViTBackend):
    def __init__(
        self, vit: ViT, images: Part, threads: int, target: Target | None = None, whole: TracedSpec | None = None
    ) -> None:
        """`whole` describes the user's module, if the ViT is a part of one."""
        super().__init__(vit, threads, target)
        self.images, self.whole = images[:CALIBRATION_IMAGES], whole

    @cached_property
    def int8(self) -> dict[str, Int8Linear]:
        batches = (self.vit.unwrapped(torch.from_numpy(x)) for x in self.images.batches(2, "Calibrating"))
        return quantize(self.vit, batches, self.target.static_int8)

    def ship(self, plan: Plan) -> tuple[nn.Module, Files]:
        model, int8 = self.model(plan), self.int8 if plan.precision == "int8" else None
        computation = (
            cascade_computation(model, plan.draft.int8, int8)
            if isinstance(model, Cascade)
            else vit_computation(model, int8)
        )
        whole = self.whole and self.whole.model_copy(update={"draft": bool(plan.draft)})
        return self.compiled(whole or model.spec, computation, plan.precision)


class CudaBackend(ViTBackend):
    """PyTorch's own kernels, replayed as a graph."""

    def __init__(self, vit: ViT, device: torch.device) -> None:
        super().__init__(vit, None)
        self.name, self.low_precision, self.device = "CUDA graph", "fp16", device

    def build(self, plan: Plan) -> nn.Module:
        return DeviceModule(self.model(plan), self.device, plan.precision)

    def ship(self, plan: Plan) -> tuple[nn.Module, Files]:
        return self.build(plan), onnx_files(export(self.vit.reduced(plan.reduction)))
