"""The plans of a traced model, each with some of its layers in int8."""

from functools import cached_property, partial
from typing import Any

import torch

from tersa.adapt.source import Callee, Original
from tersa.deploy.checked_export import CHECKED_BATCH, check_export
from tersa.deploy.computation import Computation
from tersa.deploy.export_traced import traced_computation
from tersa.deploy.session import RUNTIME_ERRORS
from tersa.deploy.targets.base import Target
from tersa.deploy.traced import trace_module
from tersa.deploy.traced_int8 import Calibrated, calibrate, layers
from tersa.errors import TersaError, first_line
from tersa.jobs.speedup.backends.base import INT8_IMAGES, SHORTCUT, TOKEN_REDUCTION, Backend, Design, Plan
from tersa.jobs.speedup.images import Part
from tersa.models.traced_spec import TracedSpec
from tersa.progress import notice


class TracedBackend(Backend):
    def __init__(self, original: Original, images: Part, threads: int, target: Target | None = None) -> None:
        super().__init__(threads, target)
        notice("Exporting the model")
        self.images = images[:INT8_IMAGES]
        self.traced = trace_module(Callee(original.module, original.forward), torch.from_numpy(images.batch(1)))
        self.layers = layers(self.traced)
        assert isinstance(original.spec, TracedSpec)
        self.whole = original.spec.model_copy(update={"gmacs": self.traced.gmacs})
        try:
            check_export(original, self.run(self.computation(self.exact)), images.batch(CHECKED_BATCH))
        except RUNTIME_ERRORS as error:
            raise TersaError(
                f"ONNX Runtime cannot run this model's export: {first_line(error)[:300]}. Replace that operator."
            ) from error

    @cached_property
    def calibrated(self) -> Calibrated:
        batches = partial(self.images.batches, 1, "Preparing int8")
        return calibrate(self.traced, batches, self.threads, self.target.static_int8)

    def computation(self, plan: Plan) -> Computation:
        return traced_computation(self.whole, self.calibrated if plan.layers else self.traced, plan.layers)

    def spec(self, design: Design) -> TracedSpec:
        return self.whole.model_copy(update={"cascade": design.cascade})

    def levers(self, plan: Plan) -> dict[str, Plan]:
        return {self.name: self.exact} | ({"int8": plan} if plan.layers else {})

    def inapplicable(self) -> dict[str, str]:
        return dict.fromkeys([SHORTCUT, TOKEN_REDUCTION], "It needs a vision transformer that Tersa can import.")

    def described(self, plan: Plan) -> dict[str, Any]:
        return {
            "gmacs": self.whole.gmacs,
            "patches": None,
            "shortcut": False,
            "int8_layers": len(plan.layers),
            "layers": len(self.layers),
        }

    def in_words(self, plan: Plan) -> str:
        if not plan.layers:
            return "the model in fp32"
        return f"the model with {len(plan.layers)} of its {len(self.layers)} layers in int8"
