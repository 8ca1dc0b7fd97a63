"""The last word on a candidate: the very model that ships, on images that the search did not see."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import nn

from tersa.deploy.checked_export import CHECKED_BATCH, check_export
from tersa.deploy.devices import as_run
from tersa.errors import TersaError
from tersa.jobs.speedup.backends import Backend, Plan
from tersa.jobs.speedup.budget import Budget, Quality
from tersa.jobs.speedup.sample import Part
from tersa.jobs.speedup.search import Trial
from tersa.measure.intervals import Estimate
from tersa.measure.timer import Timings, on_input, race
from tersa.models.spec import Reduction, Run
from tersa.progress import notice

ORIGINAL = "Original"


@dataclass(frozen=True)
class Verified:
    trial: Trial
    model: nn.Module
    onnx: bytes
    outputs: np.ndarray
    quality: Quality
    levers: dict[str, Plan]  # each adds to the one before; the last is the shipped model
    timings: Timings  # of the original and of each lever
    speedup: Estimate
    steps_back: int


@dataclass(frozen=True)
class Verifier:
    backend: Backend
    budget: Budget
    images: Part
    original: Run
    original_outputs: np.ndarray
    batch: int

    def first_to_pass(self, trials: Iterable[Trial]) -> Verified:
        for steps_back, trial in enumerate(trials):
            notice("Verifying on the unseen images")
            model, onnx = self.backend.ship(trial.plan)
            outputs = self.images.outputs(as_run(model), self.batch, "Verifying")
            finite = np.isfinite(outputs).all()
            quality = self.budget.quality(self.original_outputs, outputs, self.images.labels) if finite else {}
            if not (finite and self.budget.holds(quality)):
                notice("The budget broke on the unseen images; stepping back")
            else:
                check_export(self.backend.model(trial.plan), self.images.batch(CHECKED_BATCH))
                levers = self.levers(trial.plan)
                timings = self.time(levers, as_run(model))
                speedup = timings.speedup([*levers][-1], over=ORIGINAL)
                if speedup.value > 1:
                    return Verified(trial, model, onnx, outputs, quality, levers, timings, speedup, steps_back)
        raise TersaError(
            "No model within the budget was faster than the original on this machine, so none was made. "
            "Try a wider budget or a larger --batch."
        )

    def levers(self, plan: Plan) -> dict[str, Plan]:
        spec = self.backend.vit.spec
        plain = spec.reduction if spec.fitted else Reduction(shortcut=False)
        levers = {self.backend.name: Plan("fp32", plain)}
        if plan.precision != "fp32":
            levers[plan.precision] = Plan(plan.precision, plain)
        if spec.fitted:
            return levers
        if spec.model_copy(update={"reduction": Reduction()}).queries_in_last_block:
            levers["Last-block shortcut"] = Plan(plan.precision, Reduction())
        if plan.reduction.schedule:
            levers[f"Token reduction ({plan.reduction.reducer})"] = Plan(plan.precision, plan.reduction)
        if plan.weights != "original":
            levers["Narrower heads, and distillation"] = plan
        return levers

    def time(self, levers: dict[str, Plan], shipped: Run) -> Timings:
        *earlier, last = levers
        runs = {name: as_run(self.backend.build(levers[name])) for name in earlier}
        return race(
            on_input({ORIGINAL: self.original, **runs, last: shipped}, self.images.batch(self.batch)), time_limit=25
        )
