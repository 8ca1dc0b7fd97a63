"""The candidates of a traced model, and the search for which of its layers run in int8."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import nn

from tersa.adapt.source import Callee, Original
from tersa.deploy.checked_export import CHECKED_BATCH, check_export
from tersa.deploy.devices import as_run
from tersa.deploy.export_traced import Variant, resized_gate, traced_computation
from tersa.deploy.folder import Files
from tersa.deploy.session import RUNTIME_ERRORS
from tersa.deploy.targets.base import Target
from tersa.deploy.traced import trace_module
from tersa.deploy.traced_int8 import Calibrated, calibrate, layers
from tersa.errors import TersaError, first_line
from tersa.jobs.speedup.backends import CALIBRATION_IMAGES, SHORTCUT, TOKEN_REDUCTION, Backend, Plan
from tersa.jobs.speedup.sample import Part
from tersa.jobs.speedup.search import FASTER, Search, Trial, trial_key
from tersa.models.traced_spec import TracedSpec
from tersa.progress import notice, showing_progress, track

MOST_GROUPS, HARM_IMAGES = 32, 16  # the layers' harm is measured in groups of neighbours, on a few images
ROOMY = 0.4  # of the budget; a fallback that spends more leaves a draft too little


class TracedModel:
    """The original at one input size, once its export agrees with it. It is calibrated on first need."""

    def __init__(self, original: Original, images: Part, backend: Backend) -> None:
        self.original, self.images, self.backend = original, images[:CALIBRATION_IMAGES], backend
        self.size = original.spec.preprocess.crop
        notice(f"Exporting the model at {self.size[0]}×{self.size[1]}")
        self.traced = trace_module(Callee(original.module, original.forward), self.resized(images.batch(1)))
        self.layers = layers(self.traced)
        assert isinstance(original.spec, TracedSpec)
        self.spec = original.spec.model_copy(update={"gmacs": self.traced.gmacs})
        try:
            exported = backend.run(traced_computation(self.spec, Variant(self.traced).write))
            check_export(original, exported, self.resized(images.batch(CHECKED_BATCH)).numpy())
        except RUNTIME_ERRORS as error:
            raise TersaError(
                f"ONNX Runtime cannot run this model's export: {first_line(error)[:300]}. Replace that operator."
            ) from error

    def resized(self, pixels: np.ndarray) -> torch.Tensor:
        return nn.functional.interpolate(torch.from_numpy(pixels), self.size, mode="bilinear")

    @cached_property
    def calibrated(self) -> Calibrated:
        def images() -> Iterator[np.ndarray]:
            return (self.resized(x).numpy() for x in self.images.batches(1, "Calibrating"))

        return calibrate(self.traced, images, self.backend.threads, self.backend.target.static_int8)

    def variant(self, int8: frozenset[int]) -> Variant:
        return Variant(self.traced, self.calibrated, int8) if int8 else Variant(self.traced)


@dataclass(frozen=True, eq=False)
class ResizedDraft:
    model: TracedModel
    int8: frozenset[int]
    limit: float = 0.0

    @property
    def gmacs(self) -> float:
        return self.model.traced.gmacs


class TracedBackend(Backend):
    def __init__(self, original: Original, images: Part, threads: int, target: Target | None = None) -> None:
        super().__init__(threads, target)
        self.model = TracedModel(original, images, self)
        self.spec = self.model.spec

    def ship(self, plan: Plan) -> tuple[nn.Module, Files]:
        spec, draft = self.spec.model_copy(update={"draft": bool(plan.draft)}), plan.draft
        gate = draft and resized_gate(spec, draft.model.variant(draft.int8), draft.limit)
        return self.compiled(
            spec, traced_computation(spec, self.model.variant(plan.layers).write, gate), plan.precision
        )

    def alone(self, draft: ResizedDraft) -> nn.Module:
        computation = traced_computation(self.spec, draft.model.variant(draft.int8).write_resized)
        return self.compiled(self.spec, computation, "fp32")[0]

    def levers(self, plan: Plan) -> dict[str, Plan]:
        return {self.name: self.exact} | ({"int8": plan.without_draft} if plan.layers else {})

    def inapplicable(self) -> dict[str, str]:
        return dict.fromkeys([SHORTCUT, TOKEN_REDUCTION], "It needs a vision transformer that Tersa can import.")

    def described(self, plan: Plan) -> dict[str, Any]:
        return {
            "gmacs": self.spec.gmacs,
            "patches": None,
            "shortcut": False,
            "int8_layers": len(plan.layers),
            "layers": len(self.model.layers),
        }

    def identity(self) -> Iterator[bytes | np.ndarray]:
        yield self.spec.preprocess.model_dump_json(exclude={"pixel_range"}).encode()
        yield from self.model.traced.identity()


class LayerSearch(Search):
    backend: TracedBackend

    def explore(self, reducers: list[str]) -> None:
        exact, every = self.start(), self.backend.model.layers
        # Between float layers, an int8 convolution must convert its maps both ways, which can cost more than it saves.
        linear = frozenset(index for index, layer in enumerate(every) if not layer.is_conv)
        choices = [
            Plan("int8", layers=chosen) for chosen in dict.fromkeys([linear, frozenset(range(len(every)))]) if chosen
        ]
        self.rounded = min(
            (self.measure(plan, 1, rounds=12) for plan in choices), key=lambda trial: trial.time, default=None
        )
        if self.rounded is None or self.rounded.time > FASTER * exact.time:
            return
        self.rounded = self.add(self.rounded.plan)
        plans = [self.rounded.plan] if self.rounded.spent <= ROOMY * self.spendable else self.by_harm(self.rounded.plan)
        self.bisect(plans, self.within)

    def leave_room(self) -> None:
        """Adds a candidate that leaves most of the budget to a draft."""
        self.bisect(self.bisected, lambda trial: trial.spent <= ROOMY)

    def by_harm(self, whole: Plan) -> list[Plan]:
        """From mild to severe. Each adds the layers with the least harm for their work."""
        model, images = self.backend.model, self.images[:HARM_IMAGES]
        groups = [
            frozenset(part.tolist())
            for part in np.array_split(sorted(whole.layers), min(len(whole.layers), MOST_GROUPS))
        ]

        def price(group: frozenset[int]) -> float:
            plan = Plan("int8", layers=group)
            with showing_progress(False):
                outputs = self.store.array(
                    self.backend.key(f"harm {trial_key(plan)}"),
                    lambda: images.outputs(as_run(self.backend.build(plan)), 1, ""),
                )
            harm = np.nan_to_num(self.budget.distortion(self.original[: len(images)], outputs), nan=np.inf)
            return float(harm) / sum(model.traced.macs(model.layers[index].node) for index in group)

        prices = {group: price(group) for group in track(groups, "Measuring what int8 costs in each layer")}
        return [
            Plan("int8", layers=chosen) for chosen in accumulate(sorted(groups, key=prices.__getitem__), operator.or_)
        ]

    def steadied(self, trials: list[Trial]) -> list[Trial]:
        """One that is hardly faster than float32 is not worth its error."""
        return [trial for trial in trials if trial.time <= FASTER * self.frontier[0].time]
