"""Makes a draft: chooses its shape by the mean latency that it promises, distils it, and fits its guards."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from tersa.deploy.devices import as_run
from tersa.errors import TersaError
from tersa.jobs.speedup.backends import Int8Draft
from tersa.jobs.speedup.coverage import Coverage
from tersa.jobs.speedup.draft.compiled import observe, quantized, same_int8
from tersa.jobs.speedup.draft.distil import Distillation
from tersa.jobs.speedup.draft.guards import with_guards
from tersa.jobs.speedup.draft.probes import Probe, Prober
from tersa.jobs.speedup.draft.shapes import assembled
from tersa.jobs.speedup.reference import teacher
from tersa.jobs.speedup.search import Search, Trial, trial_key
from tersa.jobs.speedup.store import Arrays, as_array, as_text
from tersa.jobs.tasks.classify import TopOneBudget, class_counts
from tersa.jobs.train.checkpoint import Checkpoint
from tersa.models.cascade import Draft
from tersa.models.spec import DraftSpec
from tersa.progress import notice

DEFAULT_MINUTES = 1.5, 3.0  # the least and the most; a slow machine has less of its time left for training
MOST_FALLBACKS, FEWEST_HARD = 3, 64
MILDER = 1.5  # times less distortion, from one fallback that is tried to the next
SLOWEST = 1.15  # the most that an image which falls back may take, as a multiple of plain int8's time
TEACHER_KL = 0.02  # nats; a faster model this near the original labels the views
SPENDABLE = 0.6  # about the share of a budget that the threshold's margins leave
# A few changed answers decide the share at any one loss, so it is a mean over these multiples of the loss.
# They lean to the high side, as training has yet to come.
LOSS_MULTIPLES = np.geomspace(0.75, 4, 6)
QUICK_DRAFT = 0.8  # of the time of the fastest model with no draft
OWN_HEAD_FLOOR = 0.35  # no draft with all of the blocks gives a lower mean time


@dataclass(frozen=True)
class Distilled:
    draft: Int8Draft
    time: float  # as a multiple of the baseline's
    fallbacks: list[Trial]  # the most promising first
    about: dict[str, Any]  # for the report


@dataclass(frozen=True)
class Drafter:
    prober: Prober
    budget: TopOneBudget
    minutes: float | None  # of training
    deadline: float  # for the training, if it has no minutes
    seed: int
    notes: list[str] = field(default_factory=list)

    @property
    def search(self) -> Search:
        return self.prober.search

    def run(self) -> Distilled:
        store, images = self.search.store, self.prober.images
        key = f"draft {self.prober.reducer} {'default' if self.minutes is None else float(self.minutes)}"
        chosen = store.once(f"probe {self.prober.reducer}", self.best_probe)
        probe = Probe(self.unpacked(chosen), float(chosen["time"]), chosen["logits"])
        fallbacks = self.ranked_fallbacks(probe)
        trained = store.once(key, lambda: self.trained(probe.draft, key))
        self.notes.extend(filter(None, [as_text(trained["failure"])]))
        int8 = quantized(self.unpacked(trained), images)
        guarded = with_guards(
            int8.model, partial(observe, int8, self.prober.cluster.threads), images, self.prober.original
        )
        about = {"minutes": float(trained["minutes"]), "views": int(trained["views"]), "tried": int(chosen["tried"])}
        return Distilled(same_int8(int8, guarded), probe.time, fallbacks, about)

    def best_probe(self) -> Arrays:
        def promise(probe: Probe) -> float:
            return min(
                self.mean_time(probe, trial.time, self.expected_drop(trial)) for trial in self.fallbacks(probe.time)
            )

        # A new head cannot learn a class from a few images, and would answer it wrongly with confidence.
        probes = [] if Coverage(class_counts(self.prober.original)).rare else list(self.prober.new_heads())
        if min(map(promise, probes), default=1) > OWN_HEAD_FLOOR:
            probes += self.prober.own_heads()
        for probe in probes:
            notice(f"Tried {describe(probe.draft.spec)}: {probe.time:.0%} of int8's time, {promise(probe):.0%} in all")
        # Training makes a draft surer, but no faster, so one that is slow already cannot come to pay.
        ceiling = QUICK_DRAFT * min(trial.time for trial in self.fallbacks(0))
        best = min([probe for probe in probes if probe.time <= ceiling] or probes, key=promise)
        return self.packed(best.draft) | {
            "time": np.array(best.time),
            "logits": best.logits,
            "tried": np.array(len(probes)),
        }

    def fallbacks(self, draft_time: float) -> list[Trial]:
        """Those that keep the slow case short, if any within the budget does."""
        within = list(filter(self.search.within, self.search.frontier))
        quick = [trial for trial in within if draft_time + trial.time <= SLOWEST]
        return quick or [min(within, key=lambda trial: trial.time)]

    def ranked_fallbacks(self, probe: Probe) -> list[Trial]:
        """A faster fallback leaves the draft less of the budget. Each is scored on the images that it would get."""
        search, images, spaced = self.search, self.prober.images, list[Trial]()
        for trial in sorted(self.fallbacks(probe.time), key=lambda trial: trial.time):
            if len(spaced) < MOST_FALLBACKS and (not spaced or trial.distortion < spaced[-1].distortion / MILDER):
                spaced.append(trial)
        hard = np.argsort(_doubts(probe.logits))[::-1][: max(len(probe.logits) // 4, FEWEST_HARD)].tolist()

        def mean_time(trial: Trial) -> float:
            outputs = search.store.array(
                f"hard {self.prober.reducer} {trial_key(trial.plan)}",
                lambda: images.subset(hard).outputs(as_run(search.backend.build(trial.plan)), 8, "Scoring a fallback"),
            )
            measured = self.budget.losses(self.prober.original[hard], outputs).sum() / len(probe.logits)
            # A few changed answers decide the measured drop, so the search's steadier estimate counts too.
            return self.mean_time(probe, trial.time, (measured + self.expected_drop(trial)) / 2)

        return sorted(spaced, key=mean_time)

    def expected_drop(self, fallback: Trial) -> float:
        """It errs on the hard images, which are those that it gets, so all of its drop counts."""
        return SPENDABLE * self.budget.max_drop * fallback.spent

    def mean_time(self, probe: Probe, fallback_time: float, fallback_drop: float) -> float:
        """An estimate, from the draft's answers before training."""
        losses = self.budget.losses(self.prober.original[: len(probe.logits)], probe.logits)
        risks = losses[np.argsort(_doubts(probe.logits))].cumsum() / len(losses)
        left = SPENDABLE * self.budget.max_drop - fallback_drop
        return probe.time + fallback_time * float((risks > left * LOSS_MULTIPLES[:, None]).mean())

    def trained(self, draft: Draft, key: str) -> Arrays:
        prober, search, views, failure = self.prober, self.search, 0, ""
        left = (self.deadline - time.monotonic()) / 60
        if minutes := float(np.clip(left, *DEFAULT_MINUTES)) if self.minutes is None else self.minutes:
            notice(f"Distilling {describe(draft.spec)}, on {len(prober.images)} images")
            features = observe(
                quantized(draft, prober.images[:8]), prober.cluster.threads, prober.images[:256]
            ).features
            folder = search.store.folder
            checkpoint = Checkpoint(folder / key.replace(" ", "-"), search.store.run) if folder else None
            distillation = Distillation(
                teacher(search, TEACHER_KL), prober.images, prober.original, prober.cluster, self.seed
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
        return assembled(DraftSpec.model_validate_json(as_text(arrays["spec"])), weights)


def _doubts(logits: np.ndarray) -> np.ndarray:
    second, first = np.sort(logits, axis=1)[:, -2:].T
    return second - first


def describe(spec: DraftSpec) -> str:
    arch, head = spec.trunk.architecture, "a new head" if spec.new_head else "its own head"
    size = "×".join(map(str, arch.image_size))
    return f"a draft of {arch.depth} blocks at {size}, with MLPs {arch.mlp_width} wide and {head}"
