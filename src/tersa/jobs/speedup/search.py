"""Finds the fast candidates that stay within a budget, by building, timing and scoring each one."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tersa.deploy.devices import as_run
from tersa.deploy.folder import Precision
from tersa.jobs.speedup.backends import Backend, Plan
from tersa.jobs.speedup.sample import Part
from tersa.jobs.speedup.schedules import Planner, Schedule, even_schedule, feasible, probe_schedules
from tersa.jobs.speedup.store import Arrays, Store
from tersa.jobs.tasks.base import Budget
from tersa.measure.timer import on_input, time_interleaved
from tersa.models.finite import is_finite
from tersa.models.spec import Reduction, Run, Spec
from tersa.nn.reducers import REDUCERS
from tersa.progress import notice, showing_progress, track

PROBE_IMAGES = 64
STEP_BACK = 2  # schedules
FEWEST_PATCHES = 4  # with fewer, there is nothing worth reducing
MAX_ROUNDING_DISTORTION = 0.01  # a distortion from rounding that would hide the effect of a cut


@dataclass(frozen=True)
class Trial:
    plan: Plan
    time: float  # as a multiple of the baseline's
    outputs: np.ndarray
    distortion: float
    spent: float


def trial_key(plan: Plan) -> str:
    return " ".join(map(str, [plan.precision, plan.reduction.reducer, *plan.reduction.schedule]))


def base_reduction(spec: Spec) -> Reduction:
    """What the search starts from: no reduction, unless the weights were fitted to one."""
    return spec.reduction if spec.fitted else Reduction()


class Search:
    def __init__(
        self,
        backend: Backend,
        budget: Budget,
        images: Part,
        original: np.ndarray,
        batch: int,
        store: Store | None = None,
    ) -> None:
        self.store = store or Store()
        self.backend, self.budget, self.images, self.original, self.batch = backend, budget, images, original, batch
        arch = backend.vit.spec.architecture
        self.base = base_reduction(backend.vit.spec)
        self.planner: Planner
        self.bisected: list[Plan] = []  # the last list that was bisected
        self.patches, self.blocks = arch.patches, arch.depth - 1
        self.probe_images = min(PROBE_IMAGES, max(len(images) // 2, 32))
        self.reducers: list[Trial] = []  # each reducer on one schedule
        self.frontier: list[Trial] = []  # the candidates to choose among
        self.milder: dict[Plan, Plan] = {}  # where to step back to from each plan
        self.spendable = 1.0  # the share of the budget that a candidate which cuts tokens may spend

    @cached_property
    def baseline(self) -> Run:
        """Every candidate is timed interleaved with this model, which cancels the machine's drift over the search."""
        return as_run(self.backend.build(Plan(self.backend.low_precision, self.base)))

    def candidates(self) -> Iterator[Trial]:
        """The fastest candidate within the budget; then, each time one is turned down, the fastest milder one."""
        ceiling, exact = math.inf, self.frontier[0]
        while True:
            vars(self).pop("baseline", None)  # its memory is needed for the check
            within = [trial for trial in self.frontier if self.within(trial) and trial.distortion < ceiling]
            yield (fastest := min([exact, *within], key=lambda trial: trial.time))
            if fastest is exact:
                return
            ceiling = fastest.distortion
            milder = self.milder.get(fastest.plan)
            if milder and all(trial.plan != milder for trial in self.frontier):
                self.frontier.append(_announced(self.score(milder)))

    def explore(self, reducers: list[str]) -> None:
        """Fills the frontier. The first reducer is the one to beat."""
        # With no new reduction, float32 is the original up to rounding, so there is nothing to score.
        exact = Plan("fp32", self.base)
        self.frontier.append(Trial(exact, self.measure(exact, 1).time, self.original, 0, 0))
        rounded = _announced(self.score(Plan(self.backend.low_precision, self.base)))
        self.frontier.append(rounded)
        precisions: list[Precision] = [rounded.plan.precision] if rounded.spent <= 1 else []
        if not rounded.spent <= 0.5 or rounded.time > 0.9 * self.frontier[0].time:  # harmful, or hardly faster
            precisions.append("fp32")
        if self.blocks and self.patches >= FEWEST_PATCHES and not self.backend.vit.spec.fitted:
            # Harm is measured where it is cheapest, unless that precision's rounding hides it.
            precision = rounded.plan.precision if rounded.distortion < MAX_ROUNDING_DISTORTION else "fp32"
            self.planner = self.fit_planner(reducers[0], precision)
            for precision in precisions:
                # Which reducer is best depends on how deep the cut is, so they meet where the budget runs out.
                edge = self.bisect(self.plans(precision, reducers[0]), self.within)
                if edge and (best := self.best_reducer(reducers, edge, precision)) != reducers[0]:
                    self.bisect(self.plans(precision, best), self.within)

    def within(self, trial: Trial) -> bool:
        return trial.spent <= (self.spendable if trial.plan.reduction.schedule else 1)

    def tighten(self, spendable: float) -> None:
        self.spendable = spendable
        self.bisect(self.bisected, self.within)

    def reach(self, time: float) -> None:
        """Adds the mildest candidate that takes this time at most."""
        plans = [replace(plan, precision=self.backend.low_precision) for plan in self.bisected]
        self.bisect(plans, lambda trial: trial.time > time)

    def best_reducer(self, names: list[str], schedule: Schedule, precision: Precision) -> str:
        if len(names) == 1:
            return names[0]
        trials = {}
        for name in track(names, "Comparing reducers"):
            reduction = Reduction(reducer=name, schedule=feasible(self.patches, schedule, REDUCERS[name].fewest))
            trials[name] = self.measure(Plan(precision, reduction), self.probe_images)
        self.reducers += trials.values()
        # Their times differ by a few per cent, as timings do by chance, so time gets no more weight than this.
        return min(names, key=lambda name: trials[name].distortion * trials[name].time)

    def fit_planner(self, reducer: str, precision: Precision) -> Planner:
        notice(f"Measuring what {reducer} costs at each block")
        fewest, whole = REDUCERS[reducer].fewest, (self.patches,) * self.blocks
        probes = probe_schedules(self.patches, self.blocks, fewest)
        # These two are only timed: they show the reducer's own cost, and the cost that no reduction removes.
        extremes = [even_schedule(self.patches, self.blocks, 1 - self.blocks / self.patches, fewest)]
        extremes.append(even_schedule(self.patches, self.blocks, -self.patches, fewest))
        effort = dict.fromkeys(extremes, (1, 24)) | dict.fromkeys([whole, *probes], (self.probe_images, 6))
        trials = {
            schedule: self.measure(Plan(precision, Reduction(reducer=reducer, schedule=schedule)), *effort[schedule])
            for schedule in track(effort, "Probing blocks")
        }
        harms = {probe: trials[probe].distortion - trials[whole].distortion for probe in probes}
        return Planner.fit(self.patches, harms, {schedule: trial.time for schedule, trial in trials.items()})

    def plans(self, precision: Precision, reducer: str) -> list[Plan]:
        """From mild to severe."""
        schedules = self.planner.schedules(REDUCERS[reducer].fewest)
        return [Plan(precision, Reduction(reducer=reducer, schedule=schedule)) for schedule in schedules]

    def bisect(self, plans: list[Plan], go_on: Callable[[Trial], bool]) -> Schedule | None:
        """Of plans from mild to severe, the schedule of the last from which to go on; the first, if there is none."""
        self.bisected, known = plans, {trial.plan: trial for trial in self.frontier}
        self.milder |= dict(zip(plans[STEP_BACK:], plans, strict=False))
        low, high, trials = -1, len(plans), []
        for _ in track(range(math.ceil(math.log2(len(plans) + 1))), "Searching schedules"):
            if high - low > 1:
                middle = (low + high) // 2
                if not (trial := known.get(plans[middle])):
                    trials.append(trial := _announced(self.score(plans[middle])))
                low, high = (middle, high) if go_on(trial) else (low, middle)
        # Neighbouring plans differ by less than one timing's noise, so each is averaged with the fit to all timings.
        ratios = [trial.time / self.planner.time(trial.plan.reduction.schedule) for trial in trials]
        for trial, ratio in zip(trials, ratios, strict=True):
            self.frontier.append(replace(trial, time=trial.time * math.sqrt(statistics.median(ratios) / ratio)))
        return plans[max(low, 0)].reduction.schedule if plans else None

    def score(self, plan: Plan) -> Trial:
        return self.measure(plan, len(self.images), rounds=12)

    def measure(self, plan: Plan, count: int, rounds: int = 6) -> Trial:
        def built_and_run() -> Arrays:
            with showing_progress(False):
                run = as_run(self.backend.build(plan))
                outputs = self.images[:count].outputs(run, self.batch, "Scoring")
            return {"outputs": outputs, "time": np.array(self.time(run, rounds))}

        found = self.store.once(f"trial {trial_key(plan)} on {count}", built_and_run)
        time, outputs, original = float(found["time"]), found["outputs"], self.original[:count]
        if not is_finite(outputs):  # half precision can overflow
            return Trial(plan, time, outputs, math.inf, math.inf)
        spent = self.budget.spent(original, outputs, self.images.labels[:count])
        return Trial(plan, time, outputs, self.budget.distortion(original, outputs), spent)

    def time(self, run: Run, rounds: int) -> float:
        """As a multiple of the baseline's."""
        with showing_progress(False):
            runs = on_input({"baseline": self.baseline, "trial": run}, self.images.batch(self.batch))
            return 1 / time_interleaved(runs, rounds, time_limit=rounds / 2).speedup("trial", over="baseline").value


def _announced(trial: Trial) -> Trial:
    plan = trial.plan
    tokens = " ".join(map(str, plan.reduction.schedule)) or "all tokens"
    notice(f"Tried {plan.precision}, {plan.reduction.reducer or 'keeping'} {tokens}: {trial.spent:.0%} of the budget")
    return trial
