"""Makes a draft: chooses its shape by the mean latency that it promises, distils it, and fits its guards."""

import json
import time
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from tersa.errors import TersaError
from tersa.jobs.speedup.backends import CALIBRATION_IMAGES
from tersa.jobs.speedup.coverage import Coverage
from tersa.jobs.speedup.draft.compiled import same_int8
from tersa.jobs.speedup.draft.distil import Distillation
from tersa.jobs.speedup.draft.fallbacks import Drafted, Observation, Prospects
from tersa.jobs.speedup.draft.guards import guard_limits, margin_doubts, with_guards
from tersa.jobs.speedup.draft.probes import Probe, Prober
from tersa.jobs.speedup.draft.shapes import assembled, rebuilt, with_wrapper
from tersa.jobs.speedup.reference import teacher
from tersa.jobs.speedup.sample import Part
from tersa.jobs.speedup.store import Arrays, as_array, as_text
from tersa.jobs.speedup.token_search import TokenSearch
from tersa.jobs.speedup.vit_backends import Int8Draft
from tersa.jobs.train.checkpoint import Checkpoint
from tersa.jobs.train.cluster import Cluster
from tersa.models.cascade import Draft
from tersa.models.spec import DraftSpec
from tersa.progress import notice

DEFAULT_MINUTES = 1.5, 3.0  # the least and the most; a slow machine has less of its time left for training
SLOWEST = 1.15  # the most that an image which falls back may take, as a multiple of plain int8's time
TEACHER_KL = 0.02  # nats; a faster model this near the original labels the views
QUICK_DRAFT = 0.8  # of the time of the fastest model with no draft
PRUNED_FLOOR = 0.3  # of the mean time; above it, whole MLPs may repay their cost, as in a small model
OWN_HEAD_FLOOR = 0.35  # no draft with all of the blocks gives a lower mean time


@dataclass(frozen=True)
class Training:
    """The user's options for a draft that is distilled."""

    reducer: str
    cluster: Cluster
    minutes: float | None
    deadline: float  # if it has no minutes
    seed: int
    notes: list[str]


@dataclass(frozen=True)
class Drafter:
    prober: Prober
    training: Training

    @property
    def search(self) -> TokenSearch:
        return self.prober.search

    @cached_property
    def prospects(self) -> Prospects:
        return Prospects(self.search, self.prober.budget, self.prober.images, self.prober.original, SLOWEST)

    def run(self) -> Drafted:
        prober, store, minutes = self.prober, self.search.store, self.training.minutes
        name = f"{prober.reducer} multilabel" if prober.budget.multilabel else prober.reducer
        key = f"draft {name} {'default' if minutes is None else float(minutes)}"
        chosen = store.once(f"probe {name}", self.best_probe)
        # The choice and the training serve every target. Each times the draft for itself.
        probe, timed = self.unpacked(chosen), self.search.backend.key(f"time of probe {name}")
        latency = float(store.array(timed, lambda: np.array(prober.time(prober.quantized(probe)))))
        fallbacks = self.prospects.ranked(chosen["logits"], latency, name)
        trained = store.once(key, lambda: self.trained(probe, key))
        self.training.notes.extend(filter(None, [as_text(trained["failure"])]))
        int8 = prober.quantized(self.unpacked(trained), CALIBRATION_IMAGES)
        rare = Coverage(prober.budget.counts(prober.original)).guarded
        guarded = with_guards(int8.model, partial(prober.observe, int8), prober.images, rare)
        about = {
            "description": describe(guarded.spec),
            "schedule": list(guarded.spec.trunk.reduction.schedule),
            "minutes": float(trained["minutes"]),
            "views": int(trained["views"]),
            "tried": int(chosen["tried"]),
            "guards": True,
        }
        return Drafted(partial(self.observation, same_int8(int8, guarded)), latency, fallbacks, about)

    def observation(self, draft: Int8Draft, images: Part, original: np.ndarray) -> Observation:
        observed = self.prober.observe(draft, images)
        limits = guard_limits(draft.model, observed.doubts, original)

        def limited(margin: float) -> Int8Draft:
            return Int8Draft(rebuilt(draft.model, {}, limits=limits.model_copy(update={"margin": margin})), draft.int8)

        return Observation(observed.logits, margin_doubts(observed.doubts, limits), limited)

    def best_probe(self) -> Arrays:
        def promise(probe: Probe) -> float:
            return self.prospects.promise(probe.logits, probe.time)

        # A new head cannot learn a class from a few images, and would answer it wrongly with confidence.
        probes = list[Probe]()
        if not Coverage(self.prober.budget.counts(self.prober.original)).rare:
            probes += self.prober.new_heads(prune=True)
            if min(map(promise, probes)) > PRUNED_FLOOR:
                probes += self.prober.new_heads(prune=False)
        if min(map(promise, probes), default=1) > OWN_HEAD_FLOOR:
            probes += self.prober.own_heads()
        for probe in probes:
            notice(f"Tried {describe(probe.draft.spec)}: {probe.time:.0%} of int8's time, {promise(probe):.0%} in all")
        # Training makes a draft surer, but no faster, so one that is slow already cannot come to pay.
        ceiling = QUICK_DRAFT * min(trial.time for trial in self.prospects.fallbacks(0))
        best = min([probe for probe in probes if probe.time <= ceiling] or probes, key=promise)
        return self.packed(best.draft) | {"logits": best.logits, "tried": np.array(len(probes))}

    def trained(self, draft: Draft, key: str) -> Arrays:
        prober, search, views, failure = self.prober, self.search, 0, ""
        left = (self.training.deadline - time.monotonic()) / 60
        if (
            minutes := float(np.clip(left, *DEFAULT_MINUTES))
            if self.training.minutes is None
            else self.training.minutes
        ):
            notice(f"Distilling {describe(draft.spec)}, on {len(prober.images)} images")
            features = prober.observe(prober.quantized(draft), prober.images[:256]).features
            folder = search.store.folder
            checkpoint = Checkpoint(folder / key.replace(" ", "-"), search.store.run) if folder else None
            distillation = Distillation(
                teacher(search, prober.budget, TEACHER_KL),
                prober.images,
                prober.original,
                prober.cluster,
                self.training.seed,
            )
            try:
                draft, views = distillation.run(draft, features, 60 * minutes, checkpoint)
            except TersaError as error:  # the untrained draft may still pay
                failure = f"The draft is untrained, as its distillation stopped: {error}"
        return self.packed(draft) | {
            "views": np.array(views),
            "minutes": np.array(minutes),
            "failure": as_array(failure),
        }

    def packed(self, draft: Draft) -> Arrays:
        """Only the weights that are not the original's. The trunk's take half precision, which int8 cannot tell."""
        original = {weight.data_ptr() for weight in self.search.backend.vit.parameters()}
        changed = {
            f"weight {name}": (weight.half() if name.startswith("trunk.") and weight.ndim == 2 else weight).numpy()
            for name, weight in draft.state_dict().items()
            if weight.data_ptr() not in original
        }
        return changed | {"spec": as_array(draft.spec.model_dump_json())}

    def unpacked(self, arrays: Arrays) -> Draft:
        weights = {f"trunk.{name}": weight for name, weight in self.search.backend.vit.state_dict().items()}
        weights |= {
            name.removeprefix("weight "): torch.tensor(array, dtype=torch.float32)
            for name, array in arrays.items()
            if name.startswith("weight ")
        }
        return assembled(with_wrapper(json.loads(as_text(arrays["spec"])), self.search.backend.vit.spec), weights)


def describe(spec: DraftSpec) -> str:
    arch, head = spec.trunk.architecture, "a new head" if spec.new_head else "its own head"
    size = "×".join(map(str, arch.image_size))
    return f"a draft of {arch.depth} blocks at {size}, with MLPs {arch.mlp_width} wide and {head}"
