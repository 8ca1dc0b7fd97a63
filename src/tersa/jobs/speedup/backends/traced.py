"""The plans of a traced model, each with some of its layers in int8."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from tersa.adapt.source import FunctionModule, Original
from tersa.certify.images import ImageSet
from tersa.deploy.checked_export import CHECKED_BATCH, check_export
from tersa.deploy.computation import Computation
from tersa.deploy.session import RUNTIME_ERRORS
from tersa.deploy.targets.base import Target
from tersa.deploy.traced import Traced, trace_module
from tersa.deploy.traced_int8 import Calibrated, calibrate, layers, traced_computation
from tersa.errors import TersaError, first_line
from tersa.jobs.speedup.backends.base import INT8_IMAGES, RESOLUTION, SHORTCUT, TOKEN_REDUCTION, Backend, Design, Plan
from tersa.jobs.speedup.backends.resolution import Size, resizing, smaller_sizes
from tersa.models.traced_spec import TracedSpec
from tersa.progress import notice

USUAL_STRIDE = 32  # a network that joins its maps needs sides that its stride divides


class TracedBackend(Backend):
    def __init__(self, original: Original, images: ImageSet, threads: int, target: Target | None = None) -> None:
        super().__init__(threads, target)
        notice("Exporting the model")
        assert isinstance(original.spec, TracedSpec)
        self.original, self.whole, self.images = original, original.spec, images[:INT8_IMAGES]
        self.traces: dict[Size | None, Traced] = {None: self.checked_trace(self.images.batch(CHECKED_BATCH))}
        self.calibrations: dict[Size | None, Calibrated] = {}
        self.traced = self.traces[None]
        self.layers, self.whole = layers(self.traced), self.whole.model_copy(update={"gmacs": self.traced.gmacs})

    def checked_trace(self, pixels: np.ndarray) -> Traced:
        try:
            return self.trace(pixels)
        except RUNTIME_ERRORS as error:
            raise TersaError(
                f"ONNX Runtime cannot run this model's export: {first_line(error)[:300]}. Replace that operator."
            ) from error

    def trace(self, pixels: np.ndarray) -> Traced:
        """Traces the model for pictures of this size, and checks it against the original."""
        traced = trace_module(FunctionModule(self.original.module, self.original.forward), torch.from_numpy(pixels[:1]))
        check_export(self.original, self.run(traced_computation(self.whole, traced)), pixels)
        return traced

    def smaller_sizes(self) -> Iterator[Size]:
        """Tries each size, as nothing else shows whether a model takes it."""
        crop = self.whole.preprocess.crop
        height, width = (min(math.gcd(side, USUAL_STRIDE), math.ceil(side / 4)) for side in crop)
        for size in smaller_sizes(crop, (height, width)):
            try:
                self.traces[size] = self.traces.get(size) or self.trace_at(size)
            except Exception:  # from the model's own code
                return
            yield size

    def trace_at(self, size: Size) -> Traced:
        pixels = F.interpolate(torch.from_numpy(self.images.batch(CHECKED_BATCH)), size, mode="bilinear")
        self.original(pixels[:1])  # which fails sooner than a trace
        small, full = self.checked_trace(pixels.numpy()), self.traced
        shrinking = resizing(full.shapes[full.input], small.shapes[small.input])
        return shrinking.followed_by(small).followed_by(resizing(small.shapes[small.output], full.shapes[full.output]))

    def calibrated(self, size: Size | None) -> Calibrated:
        if size not in self.calibrations:
            batches = partial(self.images.batches, 1, "Preparing int8")
            self.calibrations[size] = calibrate(self.traces[size], batches, self.threads, self.target.static_int8)
        return self.calibrations[size]

    def computation(self, plan: Plan) -> Computation:
        model = self.calibrated(plan.size) if plan.layers else self.traces[plan.size]
        return traced_computation(self.whole, model, plan.layers)

    def spec(self, design: Design) -> TracedSpec:
        return self.whole.model_copy(update={"cascade": design.cascade})

    def levers(self, plan: Plan) -> dict[str, Plan]:
        levers = {self.name: self.exact} | ({"int8": replace(plan, size=None)} if plan.layers else {})
        return levers | ({RESOLUTION: plan} if plan.size else {})

    def inapplicable(self) -> dict[str, str]:
        return dict.fromkeys([SHORTCUT, TOKEN_REDUCTION], "It needs a vision transformer that Tersa can import.")

    def described(self, plan: Plan) -> dict[str, Any]:
        return {
            "gmacs": self.traces[plan.size].gmacs,
            "patches": None,
            "shortcut": False,
            "int8_layers": len(plan.layers),
            "layers": len(self.layers),
        }

    def in_words(self, plan: Plan) -> str:
        if not plan.layers:
            return f"the model in {plan.precision}{plan.at}"
        return f"the model with {len(plan.layers)} of its {len(self.layers)} layers in int8{plan.at}"
