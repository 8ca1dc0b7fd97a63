"""The last word on a candidate: the very model that ships, on images that nothing was chosen on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from torch import nn

from tersa.deploy.checked_export import CHECKED_BATCH
from tersa.deploy.devices import as_run
from tersa.deploy.folder import Files
from tersa.deploy.heap import trim_heap
from tersa.deploy.modules import RuntimeModule
from tersa.errors import TersaError
from tersa.jobs.speedup.backends import DRAFT, Backend, Plan
from tersa.jobs.speedup.sample import Part
from tersa.jobs.speedup.search import Trial
from tersa.jobs.tasks.base import Budget, Quality
from tersa.measure.intervals import Estimate
from tersa.measure.timer import Sweep, Timings, on_input, time_interleaved
from tersa.models.finite import is_finite
from tersa.models.spec import Run
from tersa.progress import notice

ORIGINAL, SLOW_CASE = "Original", "An image that falls back"
TIMED_IMAGES = 96


@dataclass(frozen=True)
class Verified:
    trial: Trial
    model: nn.Module
    files: Files
    outputs: np.ndarray
    drafted: np.ndarray  # whether the draft answered each image
    quality: Quality
    levers: dict[str, Plan]  # each adds to the one before; the last is the shipped model
    timings: Timings  # of the original, of each lever and, with a draft, of the slow case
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
    # If the candidates passed on a calibration set, the check only vetoes one that is surely beyond the budget.
    calibrated: bool = False
    min_speedup: float | None = None  # in place of the budget

    def first_to_pass(self, trials: Iterable[Trial]) -> Verified:
        for steps_back, trial in enumerate(trials):
            notice("Verifying on the unseen images")
            model, files = self.backend.ship(trial.plan)
            outputs, drafted = self.answers(model)
            finite = is_finite(outputs)
            quality = self.budget.quality(self.original_outputs, outputs, self.images.labels) if finite else {}
            if not (finite and self.passes(quality)):
                notice("The budget broke on the unseen images; stepping back")
                continue
            self.backend.check(trial.plan, self.images.batch(CHECKED_BATCH))
            levers = self.backend.levers(trial.plan) | ({DRAFT: trial.plan} if trial.plan.draft else {})
            timings = self.time(levers, as_run(model), drafted)
            speedup = timings.speedup([*levers][-1], over=ORIGINAL)
            if speedup.value > 1 and speedup.value >= (self.min_speedup or 1):
                return Verified(trial, model, files, outputs, drafted, quality, levers, timings, speedup, steps_back)
        if self.min_speedup:
            raise TersaError(
                f"No model was {self.min_speedup:g} times as fast as the original on this machine, so none was made. "
                "Try a lower --min-speedup, with --resume to reuse this run's work."
            )
        raise TersaError(
            "No model within the budget was faster than the original on this machine, so none was made. "
            "Try a wider budget or a larger --batch."
        )

    def answers(self, model: nn.Module) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(model, RuntimeModule) and model.spec.draft:
            logits, drafted = zip(*map(model.session.route, self.images.batches(self.batch, "Verifying")), strict=True)
            return np.concatenate(logits), np.concatenate(drafted)
        return self.images.outputs(as_run(model), self.batch, "Verifying"), np.zeros(len(self.images), bool)

    def passes(self, quality: Quality) -> bool:
        if self.min_speedup:
            return True
        return not self.budget.broken(quality) if self.calibrated else self.budget.holds(quality)

    def time(self, levers: dict[str, Plan], shipped: Run, drafted: np.ndarray) -> Timings:
        trim_heap()
        *earlier, last = levers
        runs = {name: as_run(self.backend.build(levers[name])) for name in earlier}
        calls = on_input({ORIGINAL: self.original, **runs, last: shipped}, self.images.batch(self.batch))
        return time_interleaved(calls | (self.by_image(shipped, drafted) if last == DRAFT else {}), time_limit=25)

    def by_image(self, shipped: Run, drafted: np.ndarray) -> dict[str, Callable[[], object]]:
        """The mean is over a sample in which the draft answers the same share as in the whole."""
        count = self.batch * max(TIMED_IMAGES // self.batch, 1)
        ranks = ((np.arange(count) + 0.5) * len(drafted) / count).astype(np.int64)
        sample = self.images.subset(np.sort(np.argsort(drafted, kind="stable")[ranks]).tolist())
        calls: dict[str, Callable[[], object]] = {
            DRAFT: Sweep(shipped, [sample.batch(self.batch, start) for start in range(0, count, self.batch)])
        }
        # No draft is sure of noise, which stands in if every image was answered.
        hard = self.images.subset(np.flatnonzero(~drafted)[: self.batch].tolist())
        pixels = (
            hard.batch(self.batch) if hard else np.random.default_rng(0).normal(0, 9, sample.batch(self.batch).shape)
        )
        return calls | on_input({SLOW_CASE: shipped}, pixels.astype(np.float32))
