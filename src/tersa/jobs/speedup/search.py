"""Finds the fast candidates that stay within a budget, by building, timing and scoring each one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tersa.deploy.devices import as_run
from tersa.jobs.speedup.backends import Backend, Plan
from tersa.jobs.speedup.sample import Part
from tersa.jobs.speedup.store import Arrays, Store
from tersa.jobs.tasks.base import Budget
from tersa.measure.timer import on_input, time_interleaved
from tersa.models.finite import is_finite
from tersa.models.spec import Run
from tersa.progress import notice, showing_progress, track

PROBE_IMAGES = 64
FASTER = 0.97  # of float32's time; above it, a lower precision is not worth its error
HARDLY_FASTER = 0.9  # above it, float32 is searched too
STEP_BACK = 2  # plans


@dataclass(frozen=True)
class Trial:
    plan: Plan
    time: float  # as a multiple of the baseline's
    outputs: np.ndarray
    distortion: float
    spent: float


def trial_key(plan: Plan) -> str:
    return " ".join(map(str, [plan.precision, plan.reduction.reducer, *plan.reduction.schedule, *sorted(plan.layers)]))


class Search:
    """A subclass says which plans to try."""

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
        self.bisected: list[Plan] = []  # the last list that was bisected
        self.probe_images = min(PROBE_IMAGES, max(len(images) // 2, 32))
        self.rounded: Trial | None = None  # in low precision, with no other change
        self.reducers: list[Trial] = []  # each reducer on one schedule
        self.frontier: list[Trial] = []  # the candidates to choose among
        self.milder: dict[Plan, Plan] = {}  # where to step back to from each plan
        self.spendable = 1.0  # the share of the budget that a candidate may spend, other than a ViT's rounding

    @cached_property
    def baseline(self) -> Run:
        """Every candidate is timed interleaved with this model, which cancels the machine's drift over the search."""
        return as_run(self.backend.build(self.backend.baseline))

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
                self.add(milder)

    def explore(self, reducers: list[str]) -> None:
        """Fills the frontier."""
        raise NotImplementedError

    def start(self) -> Trial:
        """The exact plan is the original up to rounding, so there is nothing to score."""
        self.frontier.append(Trial(self.backend.exact, self.measure(self.backend.exact, 1).time, self.original, 0, 0))
        return self.frontier[0]

    def add(self, plan: Plan) -> Trial:
        self.frontier.append(trial := _announced(self.score(plan)))
        return trial

    def within(self, trial: Trial) -> bool:
        return trial.spent <= self.spendable

    def tighten(self, spendable: float) -> None:
        """Limits the cuts of tokens, which can cost one class far more than the mean."""

    def reach(self, time: float) -> None:
        """Adds the mildest candidate that takes this time at most."""
        plans = [replace(plan, precision=self.backend.low_precision) for plan in self.bisected]
        self.bisect(plans, lambda trial: trial.time > time)

    def bisect(self, plans: list[Plan], go_on: Callable[[Trial], bool]) -> Plan | None:
        """Of plans from mild to severe, the last from which to go on; the first, if there is none."""
        self.bisected, known = plans, {trial.plan: trial for trial in self.frontier}
        self.milder |= dict(zip(plans[STEP_BACK:], plans, strict=False))
        low, high, trials = -1, len(plans), []
        for _ in track(range(math.ceil(math.log2(len(plans) + 1))), "Searching"):
            if high - low > 1:
                middle = (low + high) // 2
                if not (trial := known.get(plans[middle])):
                    trials.append(trial := _announced(self.score(plans[middle])))
                low, high = (middle, high) if go_on(trial) else (low, middle)
        self.frontier += self.steadied(trials)
        return plans[max(low, 0)] if plans else None

    def steadied(self, trials: list[Trial]) -> list[Trial]:
        """What a bisection's new trials add to the frontier."""
        return trials

    def score(self, plan: Plan) -> Trial:
        return self.measure(plan, len(self.images), rounds=12)

    def measure(self, plan: Plan, count: int, rounds: int = 6) -> Trial:
        def built_and_run() -> Arrays:
            with showing_progress(False):
                run = as_run(self.backend.build(plan))
                outputs = self.images[:count].outputs(run, self.batch, "Scoring")
            return {"outputs": outputs, "time": np.array(self.time(run, rounds))}

        found = self.store.once(self.backend.key(f"trial {trial_key(plan)} on {count}"), built_and_run)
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
    extent = f"in {len(plan.layers)} layers" if plan.layers else f"{plan.reduction.reducer or 'keeping'} {tokens}"
    notice(f"Tried {plan.precision}, {extent}: {trial.spent:.0%} of the budget")
    return trial
