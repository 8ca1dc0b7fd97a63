"""Finds the fast candidates that stay within a budget, by building, timing and scoring each one."""

import math
from dataclasses import dataclass

import numpy as np

from tersa.deploy.folder import Precision
from tersa.deploy.modules import as_run
from tersa.jobs.speedup.backends import Backend, Plan
from tersa.jobs.speedup.budget import Budget
from tersa.jobs.speedup.sample import Part
from tersa.jobs.speedup.schedules import Planner, Schedule, even_schedule, probe_schedules, staged_schedule
from tersa.measure.timer import race
from tersa.models.spec import Reduction
from tersa.nn.reducers import REDUCERS
from tersa.progress import notice, showing_progress, track

PROBE_IMAGES = 64
TYPICAL_KEEP_RATE = 0.6


@dataclass(frozen=True)
class Trial:
    plan: Plan
    time: float  # as a multiple of the anchor's
    outputs: np.ndarray
    distortion: float
    spent: float


class Search:
    def __init__(self, backend: Backend, budget: Budget, images: Part, original: np.ndarray, batch: int) -> None:
        self.backend, self.budget, self.images, self.original, self.batch = backend, budget, images, original, batch
        arch = backend.vit.spec.architecture
        self.patches, self.blocks = arch.patches, arch.depth - 1
        self.probe_images = min(PROBE_IMAGES, max(len(images) // 2, 32))
        # Every candidate is timed in turns with this one, which cancels the machine's drift over the search.
        self.anchor = as_run(backend.build(Plan(backend.low_precision, Reduction())))
        self.reducers: list[Trial] = []  # each reducer on one schedule
        self.frontier: list[Trial] = []  # the candidates scored on all the search's images

    def run(self, reducers: list[str]) -> list[Trial]:
        """The candidates within the budget, fastest first."""
        # Without reduction, float32 is the original up to rounding, so there is nothing to score.
        exact = Plan("fp32", Reduction())
        self.frontier.append(Trial(exact, self.measure(exact, 1).time, self.original, 0, 0))
        rounded = self.score(Plan(self.backend.low_precision, Reduction()))
        precisions: list[Precision] = [rounded.plan.precision] if rounded.spent <= 1 else []
        if not rounded.spent <= 0.5 or rounded.time > 0.9 * self.frontier[0].time:  # harmful, or hardly faster
            precisions.append("fp32")
        if self.blocks and self.patches > 1:
            # Harm is measured where it is cheapest, unless that precision drowns it.
            precision = rounded.plan.precision if rounded.distortion < 0.01 else "fp32"
            reducer = self.choose_reducer(reducers, precision)
            ladder = self.plan_ladder(reducer, precision)
            for precision in precisions:
                self.climb([Plan(precision, Reduction(reducer=reducer, schedule=rung)) for rung in ladder])
        return sorted((trial for trial in self.frontier if trial.spent <= 1), key=lambda trial: trial.time)

    def choose_reducer(self, names: list[str], precision: Precision) -> str:
        schedule = staged_schedule(
            self.patches, self.blocks, TYPICAL_KEEP_RATE, lambda n: max(REDUCERS[name].fewest(n) for name in names)
        )
        for name in track(names, "Comparing reducers"):
            self.reducers.append(
                self.measure(Plan(precision, Reduction(reducer=name, schedule=schedule)), self.probe_images)
            )
        # Their times differ by a few per cent, as timings do by chance, so time gets no more weight than this.
        best = min(self.reducers, key=lambda trial: trial.distortion * trial.time)
        return str(best.plan.reduction.reducer)

    def plan_ladder(self, reducer: str, precision: Precision) -> list[Schedule]:
        notice(f"Measuring what {reducer} costs at each block")
        fewest, whole = REDUCERS[reducer].fewest, (self.patches,) * self.blocks
        probes = [probe for probe in probe_schedules(self.patches, self.blocks, fewest) if probe != whole]
        if not probes:
            return []
        # These two are only timed: they show the reducer's own cost, and the cost that no reduction removes.
        extremes = [even_schedule(self.patches, self.blocks, 1 - self.blocks / self.patches, fewest)]
        extremes.append(even_schedule(self.patches, self.blocks, -self.patches, fewest))
        effort = dict.fromkeys(extremes, (1, 24)) | dict.fromkeys([whole, *probes], (self.probe_images, 6))
        trials = {
            schedule: self.measure(Plan(precision, Reduction(reducer=reducer, schedule=schedule)), *effort[schedule])
            for schedule in track(effort, "Probing blocks")
        }
        harms = {probe: trials[probe].distortion - trials[whole].distortion for probe in probes}
        return Planner.fit(self.patches, harms, {schedule: trial.time for schedule, trial in trials.items()}).ladder(
            fewest
        )

    def climb(self, rungs: list[Plan]) -> None:
        """Bisects for the last rung within the budget, then scores the one before it, to have a step back."""
        low, high, scored = -1, len(rungs), set()
        for _ in track(range(math.ceil(math.log2(len(rungs) + 1))), "Searching schedules"):
            if high - low > 1:
                scored.add(middle := (low + high) // 2)
                low, high = (middle, high) if self.score(rungs[middle]).spent <= 1 else (low, middle)
        if low > 0 and low - 1 not in scored:
            self.score(rungs[low - 1])

    def score(self, plan: Plan) -> Trial:
        trial = self.measure(plan, len(self.images), rounds=12)
        self.frontier.append(trial)
        tokens = " ".join(map(str, plan.reduction.schedule)) or "all"
        notice(f"  {plan.precision}, tokens {tokens}: time {trial.time:.2f}, {trial.spent:.0%} of the budget")
        return trial

    def measure(self, plan: Plan, count: int, rounds: int = 6) -> Trial:
        with showing_progress(False):
            run = as_run(self.backend.build(plan))
            outputs, original = self.images[:count].outputs(run, self.batch, "Scoring"), self.original[:count]
            timings = race(
                {"anchor": self.anchor, "trial": run}, self.images.batch(self.batch), rounds, time_limit=rounds / 2
            )
        time = 1 / timings.speedup("trial", over="anchor").value
        if not np.isfinite(outputs).all():  # half precision can overflow
            return Trial(plan, time, outputs, math.inf, math.inf)
        return Trial(
            plan, time, outputs, self.budget.distortion(original, outputs), self.budget.spent(original, outputs)
        )
