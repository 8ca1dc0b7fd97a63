"""The plans of our ViT, each with a precision and a token schedule."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from tersa.certify.images import ImageSet
from tersa.deploy.checked_export import check_export
from tersa.deploy.computation import Computation
from tersa.deploy.export import vit_computation
from tersa.deploy.int8 import Int8Linear, quantize
from tersa.deploy.modules import RuntimeModule
from tersa.deploy.targets.base import Target
from tersa.jobs.speedup.backends.base import INT8_IMAGES, RESOLUTION, SHORTCUT, TOKEN_REDUCTION, Backend, Design, Plan
from tersa.jobs.speedup.backends.resolution import Size, smaller_sizes, vit_at
from tersa.measure.operations import count_gmacs
from tersa.models.any_spec import AnySpec
from tersa.models.cascade import Cascade
from tersa.models.spec import Reduction
from tersa.models.traced_spec import TracedSpec
from tersa.models.vit import ViT
from tersa.report.pictures import token_groups, token_picture

FEWEST_PATCHES = 4  # with fewer, there is nothing worth reducing


class ViTBackend(Backend):
    def __init__(
        self, vit: ViT, images: ImageSet, threads: int, target: Target | None = None, whole: TracedSpec | None = None
    ) -> None:
        """`whole` describes the user's module, if the ViT is a part of one."""
        super().__init__(threads, target)
        self.vit, self.images, self.whole = vit, images[:INT8_IMAGES], whole
        self.at_size: dict[Size | None, ViT] = {None: vit}

    @cached_property
    def int8(self) -> dict[str, Int8Linear]:
        batches = (self.vit.unwrapped(torch.from_numpy(x)) for x in self.images.batches(2, "Preparing int8"))
        return quantize(self.vit, batches, self.target.static_int8)

    @property
    def exact(self) -> Plan:
        """No reduction, unless the weights were fitted to one."""
        return Plan("fp32", self.vit.spec.reduction if self.vit.spec.fitted else Reduction())

    @property
    def baseline(self) -> Plan:
        return replace(self.exact, precision=self.low_precision)

    def planned(self, plan: Plan) -> ViT:
        """Returns the float32 ViT with the plan's size and reduction."""
        if plan.size and plan.size not in self.at_size:
            self.at_size[plan.size] = vit_at(self.vit, plan.size)
        return self.at_size[plan.size].reduced(plan.reduction)

    def smaller_sizes(self) -> Iterator[Size]:
        arch = self.vit.spec.architecture
        yield from smaller_sizes(arch.image_size, arch.patch_size) if arch.pooling == "tokens" else []

    def model(self, design: Design) -> ViT | Cascade:
        """Returns the whole design as a float32 module."""
        vit = self.planned(design.plan)
        return Cascade([draft.model for draft in design.drafts], vit, design.close_call) if design.cascade else vit

    def computation(self, plan: Plan) -> Computation:
        return vit_computation(self.planned(plan), self.int8 if plan.precision == "int8" else None)

    def spec(self, design: Design) -> AnySpec:
        return self.whole.model_copy(update={"cascade": design.cascade}) if self.whole else self.model(design).spec

    def to_save(self, design: Design, shipped: RuntimeModule) -> nn.Module:
        if self.vit.spec.wrapper or design.alone:
            return shipped
        model = self.model(design)
        model.spec = model.spec.model_copy(update={"preprocess": shipped.preprocess})
        return model

    def check(self, plan: Plan, pixels: np.ndarray) -> None:
        vit = self.planned(plan)
        check_export(vit, self.run(vit_computation(vit)), pixels)

    def levers(self, plan: Plan) -> dict[str, Plan]:
        spec = self.vit.spec
        plain = spec.reduction if spec.fitted else Reduction(shortcut=False)
        levers = {self.name: Plan("fp32", plain)}
        if plan.precision != "fp32":
            levers[plan.precision] = Plan(plan.precision, plain)
        if SHORTCUT not in self.inapplicable():
            levers[SHORTCUT] = Plan(plan.precision, Reduction())
        if plan.reduction.schedule and not spec.fitted:
            levers[f"{TOKEN_REDUCTION} ({plan.reduction.reducer})"] = plan
        return levers | ({RESOLUTION: plan} if plan.size else {})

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
        spec = self.planned(plan).spec
        return {"gmacs": count_gmacs(spec), "patches": spec.architecture.patches}

    def in_words(self, plan: Plan) -> str:
        patches, schedule = self.vit.spec.architecture.patches, plan.reduction.schedule
        kept = f", on {np.mean([patches, *schedule]) / patches:.0%} of its tokens" if schedule else ""
        return f"the model in {plan.precision}{kept}{plan.at}"

    def token_pictures(self, plan: Plan, images: ImageSet) -> list[dict[str, np.ndarray]]:
        arch, schedule = self.vit.spec.architecture, plan.reduction.schedule
        if not schedule or arch.image_size != images.preprocess.crop:
            return []
        stages = token_groups(self.vit.reduced(plan.reduction), images.pixels())
        captions = {
            f"{schedule[n - 1]} after block {n}": n for n in sorted({[*stages][len(stages) // 2], [*stages][-1]})
        }
        return [
            {"Input": picture}
            | {caption: token_picture(picture, stages[n][index], arch) for caption, n in captions.items()}
            for index, picture in enumerate(images.pictures)
        ]
