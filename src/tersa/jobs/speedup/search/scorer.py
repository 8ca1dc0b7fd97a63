"""Builds, times and scores plans. Every result is kept in the work folder."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tersa.certify.budget import Budget
from tersa.certify.images import ImageSet
from tersa.jobs.speedup.backends.base import Backend, Plan
from tersa.jobs.speedup.work import Arrays, Work
from tersa.measure.timer import on_input, time_interleaved
from tersa.models.outputs import is_finite
from tersa.models.spec import Run
from tersa.progress import notice, showing_progress

PROBE_IMAGES = 56
FASTER = 0.97  # of another model's time; above it, a model is not worth its error
SAMPLED_DEPTHS = np.array([0.3, 0.55, 0.75, 0.9, 1])  # of the way to the most severe plan that the search allows


@dataclass(frozen=True)
class Trial:
    plan: Plan
    time: float  # as a multiple of the baseline's
    outputs: np.ndarray  # on the first of the held-back images
    distortion: float
    spent: float


@dataclass(frozen=True)
class Aim:
    """How far the search goes: until a plan spends this share of the budget, and takes no more than this time."""

    spent: float
    time: float = math.inf

    def allows(self, trial: Trial) -> bool:
        return trial.spent <= self.spent or (trial.time > self.time and math.isfinite(trial.spent))


@dataclass(frozen=True)
class Found:
    trials: list[Trial]  # on all of the held-back images; the first is exact
    rounded: Trial | None = None  # in low precision, with no other change
    reducers: Sequence[Trial] = ()  # each on the same schedule

    @property
    def pareto_front(self) -> list[Trial]:
        """The trials from the exact one on, each less accurate and faster than the one before."""
        front = self.trials[:1]
        for trial in sorted(self.trials[1:], key=lambda trial: trial.distortion):
            if trial.time <= FASTER * front[-1].time and math.isfinite(trial.distortion):
                front.append(trial)
        return front


class Scorer:
    """`work` serves any target and machine, `guiding` this target on any machine, and `local` only this one."""

    def __init__(
        self, backend: Backend, budget: Budget, images: ImageSet, batch: int, work: Work, machine: str
    ) -> None:
        self.backend, self.budget, self.images, self.batch = backend, budget, images, batch
        self.work, self.guiding = work, work.within(f"{backend.target.name} {images.key}")
        self.local = self.guiding.within(f"{machine} {backend.target.version()}")
        self.last_built: dict[Plan, Run] = {}

    @cached_property
    def baseline(self) -> Run:
        """Every model is timed interleaved with this one, which cancels the machine's drift over the search."""
        return self.backend.build(self.backend.baseline)

    def built(self, plan: Plan) -> Run:
        if plan == self.backend.baseline:
            return self.baseline
        if plan not in self.last_built:
            self.last_built.clear()
            self.last_built[plan] = self.backend.build(plan)
        return self.last_built[plan]

    def say_whether_times_hold(self) -> None:
        if self.local.has("started"):
            self.work.keeping("the timings, as the machine, the libraries and the target are the same")
        elif self.work.resumed:
            notice("The machine, a library, the target or the images differ, so all is timed and certified again")
        self.local.listed("started", lambda: True)

    def free_memory(self) -> None:
        self.last_built.clear()
        vars(self).pop("baseline", None)

    def outputs(self, plan: Plan, images: ImageSet) -> np.ndarray:
        if plan == self.backend.exact and self.backend.reproduces and not images.reduced_decoding:
            return images.original
        title = f"Running {self.backend.in_words(plan)}"
        # Another CPU may round a little otherwise, which matters only on the images that certify.
        work = self.guiding if np.isin(images.digests, self.images.digests).all() else self.local
        return work.outputs(plan.key, images, partial(self.built, plan), self.batch, title)

    def time(self, key: str, model: Callable[[], Run], rounds: int = 12, batch: int | None = None) -> float:
        """Per image, as a multiple of the baseline's. A stage of a cascade runs at a `batch` of one."""

        def measured() -> Arrays:
            calls = on_input({"baseline": self.baseline}, self.images.batch(self.batch))
            calls |= on_input({"model": model()}, self.images.batch(size))
            with showing_progress(False):
                gain = time_interleaved(calls, rounds, time_limit=rounds / 2).speedup("model", over="baseline")
            return {"time": np.array(self.batch / size / gain.value)}

        size = batch or self.batch
        return float(self.local.once(f"time of {key} at {size} of {self.batch}, {rounds} rounds", measured)["time"])

    def plan_time(self, plan: Plan, rounds: int = 12, batch: int | None = None) -> float:
        return self.time(plan.key, partial(self.built, plan), rounds, batch)

    def trial(self, plan: Plan) -> Trial:
        trial = self.scored(plan, self.images, self.plan_time(plan))
        if plan != self.backend.exact:
            self.announce(self.backend.in_words(plan), trial.time)
        return trial

    def probe(self, plan: Plan, timed: bool = True) -> Trial:
        """A quick trial."""
        return self.scored(plan, self.images[:PROBE_IMAGES], self.plan_time(plan, rounds=6) if timed else math.nan)

    def distortion(self, outputs: np.ndarray) -> float:
        """Infinite if half precision has overflowed."""
        return self.budget.distortion(self.images.original[: len(outputs)], outputs) if is_finite(outputs) else math.inf

    def count_allowed(self, plans: list[Plan], aim: Aim) -> int:
        """Bisects plans from mild to severe for how many the aim allows, with the first to reach its time."""
        low, high, timed = 0, len(plans), math.isfinite(aim.time)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if aim.allows(self.probe(plans[middle], timed)) else (low, middle)
        return min(low + timed, len(plans))

    def sampled_plans(self, plans: list[Plan], aim: Aim) -> list[Plan]:
        """A few of the plans that the aim allows, closer together towards its edge."""
        counts = np.unique(np.ceil(SAMPLED_DEPTHS * self.count_allowed(plans, aim)).astype(np.int64))
        return [plans[count - 1] for count in counts if count]

    def announce(self, model: str, time: float) -> None:
        exact = self.backend.in_words(self.backend.exact)
        notice(f"Tried {model}: {self.plan_time(self.backend.exact) / time:.1f}× as fast as {exact}")

    def scored(self, plan: Plan, images: ImageSet, time: float) -> Trial:
        with showing_progress(False):
            outputs = self.outputs(plan, images)
        spent = self.budget.spent(images.original, outputs) if is_finite(outputs) else math.inf
        return Trial(plan, time, outputs, self.distortion(outputs), spent)
