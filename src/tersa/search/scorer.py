"""Times and scores plans. Every result is kept in the work folder."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from tersa.certify.budget import Budget
from tersa.certify.images import ImageSet
from tersa.measure.timer import on_input, time_interleaved
from tersa.models.devices import as_run
from tersa.models.outputs import is_finite
from tersa.models.spec import Run
from tersa.progress import notice, showing_progress
from tersa.search.builder import Builder
from tersa.search.plan import Lever, Plan, with_lever

PROBE_IMAGES = 56
ROUNDS, PROBE_ROUNDS = 12, 6  # of timing
FASTER = 0.97  # of another model's time; above it, a model is not worth its error
# Of the way to the most severe plan that the search allows.
SAMPLED_DEPTHS, BRIEF_DEPTHS = np.array([0.3, 0.55, 0.75, 0.9, 1]), np.array([0.3, 0.55, 0.8])


@dataclass(frozen=True)
class Trial:
    plan: Plan
    time: float  # as a multiple of the exact plan's
    outputs: np.ndarray  # on the first of the held-back images
    distortion: float
    spent: float


@dataclass(frozen=True)
class Aim:
    """How far the search goes: until a plan spends this share of the budget, and takes no more than this time."""

    spent: float
    time: float = math.inf
    brief: bool = False  # whether finer choices would hardly show, as behind a draft that answers most images
    close_calls: bool = False  # whether a last stage may mend those

    def allows(self, trial: Trial) -> bool:
        return trial.spent <= self.spent or (trial.time > self.time and math.isfinite(trial.spent))


@dataclass(frozen=True)
class Found:
    trials: tuple[Trial, ...] = ()  # on all of the held-back images; the first is exact
    reducers: tuple[Trial, ...] = ()  # each on the same schedule

    def adding(self, trials: Iterable[Trial], reducers: Iterable[Trial] = ()) -> Self:
        return replace(self, trials=(*self.trials, *trials), reducers=(*self.reducers, *reducers))

    @property
    def pareto_front(self) -> list[Trial]:
        """The trials from the exact one on, each less accurate and faster than the one before."""
        front = list(self.trials[:1])
        for trial in sorted(self.trials[1:], key=lambda trial: trial.distortion):
            if trial.time <= FASTER * front[-1].time and math.isfinite(trial.distortion):
                front.append(trial)
        return front


class Scorer:
    """`work` serves any target and machine, `guiding` this target on any machine, and `local` only this one."""

    def __init__(
        self, builder: Builder, budget: Budget, batch: int, machine: str, options: Mapping[str, Any] | None = None
    ) -> None:
        """`options` are the user's, by their keywords."""
        self.builder, self.budget, self.batch, self.options = builder, budget, batch, options or {}
        self.images, self.work, target = builder.images, builder.work, builder.target
        self.guiding = self.work.within(f"{target.name} {self.images.key}")
        self.local = self.guiding.within(f"{machine} {target.version()}")
        self._digests = dict[Plan, str]()

    @cached_property
    def exact(self) -> Trial:
        return self.scored(self.builder.exact, self.images, time=1.0)

    @cached_property
    def roundings(self) -> list[Trial]:
        """The fastest form in each low precision, with no other change. The mildest precision comes first."""
        return [self._fastest(lever) for lever in self.builder.levers if lever.precision]

    @property
    def rounded(self) -> Trial | None:
        return next(iter(self.roundings), None)

    def _fastest(self, lever: type[Lever]) -> Trial:
        builder = self.builder
        plans = [with_lever(builder.exact, option) for option in lever.options(builder)]
        times = {plan: self.times({repr(plan): partial(builder.runtime, plan)}, self.exact)[0] for plan in plans}
        builder.kept_open.add(plan := min(times, key=times.__getitem__))
        self.announce(builder.in_words(plan), times[plan])
        return self.scored(plan, self.images, times[plan])

    @property
    def paying(self) -> Trial | None:
        """The first of those, if it is faster than the exact one."""
        return self.rounded if self.rounded and self.rounded.time <= FASTER else None

    def starts(self, aim: Aim) -> list[Trial]:
        """What a further lever is added to: the fastest precision, and the one before unless that leaves ample room."""
        forms = [self.exact]
        for trial in self.roundings:
            if trial.time <= FASTER * forms[-1].time and aim.allows(trial):
                forms.append(trial)
        *milder, fastest = forms
        return [fastest] if fastest.spent <= aim.spent / 2 else [fastest, *milder[-1:]]

    def say_whether_times_hold(self) -> None:
        if self.local.has("started"):
            self.work.keeping("the timings, as the machine, the libraries and the target are the same")
        elif self.work.resumed:
            notice("The machine, a library, the target or the images differ, so all is timed and certified again")
        self.local.listed("started", lambda: True)

    def outputs(self, plan: Plan, images: ImageSet, guiding: bool = False) -> np.ndarray:
        """They are kept under the hash of the files that gave them. `guiding` ones never certify."""
        same_pixels = images.fit_the_canvas and not images.fast_decoding
        if plan == self.builder.exact and self.builder.reproduces and same_pixels:
            return images.original
        if plan not in self._digests:
            self._digests[plan] = self.builder.built(plan).digest
        title = f"Running {self.builder.in_words(plan)}"
        # Another CPU may round a little otherwise, which matters only on the images that certify.
        work = self.guiding if guiding or np.isin(images.digests, self.images.digests).all() else self.local
        return work.outputs(self._digests[plan], images, partial(self.builder.runtime, plan), self.batch, title)

    def times(
        self, models: Mapping[str, Callable[[], Run]], beside: Trial, rounds: int = ROUNDS, batch: int | None = None
    ) -> list[float]:
        """Per image. They are timed interleaved with a plan of known time, which cancels the machine's drift.

        A stage of a cascade gets a smaller `batch` than the one that is served.
        """

        def measured() -> list[float]:
            calls = on_input({"known": self.builder.runtime(beside.plan)}, self.images.batch(self.batch))
            calls |= on_input({key: model() for key, model in models.items()}, self.images.batch(size))
            with showing_progress(False):
                timings = time_interleaved(calls, rounds, time_limit=rounds / 2)
            return [self.batch / size / timings.speedup(key, over="known").value for key in models]

        size = batch or self.batch
        key = f"times of {list(models)} at {size} beside {beside.plan} at {self.batch}, {rounds} rounds"
        return [beside.time * share for share in self.local.listed(key, measured)]

    def plan_time(self, plan: Plan, rounds: int = ROUNDS, batch: int | None = None) -> float:
        """Beside a plan of its own precision, as a busy machine slows each precision by another factor."""
        rounded = self.rounded if any(lever.precision for lever in plan) else None
        return self.times({repr(plan): partial(self.builder.runtime, plan)}, rounded or self.exact, rounds, batch)[0]

    @cached_property
    def baseline(self) -> tuple[str, Run]:
        """The fastest form of the original, and how it runs."""
        builder = self.builder
        forms = builder.target.baselines(builder.original, builder.own, self.images.batch(self.batch))
        if len(forms) == 1:
            return next(iter(forms.items()))
        times = self.times({words: partial(forms.__getitem__, words) for words in forms}, self.exact)
        return list(forms.items())[np.argmin(times)]

    def original_time(self, baseline: Run) -> float:
        return self.times({"the original, bare": lambda: baseline}, self.exact)[0]

    def trial(self, plan: Plan) -> Trial:
        trial = self.scored(plan, self.images, self.plan_time(plan))
        self.announce(self.builder.in_words(plan), trial.time)
        return trial

    def probe(self, plan: Plan, timed: bool = True) -> Trial:
        """A quick trial."""
        return self.probed(plan, self.plan_time(plan, PROBE_ROUNDS) if timed else math.nan)

    def probed(self, plan: Plan, time: float) -> Trial:
        images = self.images[:PROBE_IMAGES]
        if self.builder.works_on_gpu:
            return self.with_outputs(plan, images, time, self.estimated(plan, images))
        return self.scored(plan, images, time)

    def estimated(self, plan: Plan, images: ImageSet) -> np.ndarray:
        """A plan's outputs from PyTorch on a GPU, plus the error that its rounding makes in the unreduced model."""
        builder = self.builder
        rounding = (*builder.exact, *(lever for lever in plan if lever.precision))
        with showing_progress(False):
            outputs = images.outputs(as_run(builder.on_device(plan), builder.device), PROBE_IMAGES, "")
            return outputs + self.outputs(rounding, images) - images.original

    def scored(self, plan: Plan, images: ImageSet, time: float) -> Trial:
        with showing_progress(False):
            return self.with_outputs(plan, images, time, self.outputs(plan, images))

    def with_outputs(self, plan: Plan, images: ImageSet, time: float, outputs: np.ndarray) -> Trial:
        spent = self.budget.spent(images.original, outputs) if is_finite(outputs) else math.inf
        return Trial(plan, time, outputs, self.distortion(outputs), spent)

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
        depths = BRIEF_DEPTHS if aim.brief else SAMPLED_DEPTHS
        counts = np.unique(np.ceil(depths * self.count_allowed(plans, aim)).astype(np.int64))
        return [plans[count - 1] for count in counts if count]

    def announce(self, model: str, time: float) -> None:
        notice(f"Tried {model}: {1 / time:.1f}× as fast as {self.builder.in_words(self.builder.exact)}")
