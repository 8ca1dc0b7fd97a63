"""Token reduction: a reducer, and how many tokens each block keeps."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from tersa.levers.schedules import Planner, even_schedule, probe_schedules
from tersa.levers.shortcut import why_blocks_are_fixed
from tersa.models.devices import as_run
from tersa.models.schedules import Schedule, feasible
from tersa.models.spec import Run
from tersa.nn.reducers import REDUCERS
from tersa.progress import notice, showing_progress, track
from tersa.search.builder import Builder
from tersa.search.plan import Lever, Plan, lever_in, with_lever
from tersa.search.scorer import PROBE_IMAGES, PROBE_ROUNDS, Aim, Found, Scorer, Trial
from tersa.targets.design import Variant

# The first is the one to beat. The rest need training, or save no more time than `topk`.
SEARCHED_REDUCERS = ["peaks", "ward", "tome", "evit", "topk"]
MAX_ROUNDING_DISTORTION = 0.01  # a distortion from rounding that would hide the effect of a cut
BRIEF_ROUNDS = 4  # of timing
FEWEST_PATCHES = 4  # with fewer, there is nothing worth reducing

Timed = tuple[str, Schedule, float]  # a reducer, its schedule and its time


@dataclass(frozen=True)
class TokenReduction(Lever):
    title = "Token reduction"

    reducer: str
    schedule: Schedule

    @classmethod
    def obstacle(cls, builder: Builder) -> str | None:
        if builder.vit is None or builder.vit.spec.fitted:
            return why_blocks_are_fixed(builder)
        arch = builder.vit.spec.architecture
        return "The model has too few blocks or patches." if arch.depth == 1 or arch.patches < FEWEST_PATCHES else None

    @classmethod
    def search(cls, scorer: Scorer, found: Found, aim: Aim) -> Found:
        """Tries a few schedules, from mild to severe."""
        reducers = (
            [named] if (named := scorer.options.get("reducer")) else SEARCHED_REDUCERS[: 1 if aim.brief else None]
        )
        # Harm is measured where it is cheapest, unless that precision's rounding hides it.
        rounded = scorer.paying
        probed = rounded if rounded and rounded.distortion < MAX_ROUNDING_DISTORTION else scorer.exact
        planner = cache(partial(_fit_planner, scorer, probed.plan, reducers[0], aim.brief))
        for start in (trial.plan for trial in scorer.starts(aim)):
            sampled, rivals = (
                [(with_lever(start, cls(reducer, tuple(schedule))), time) for reducer, schedule, time in rows]
                for rows in _schedules(scorer, planner, start, reducers, aim)
            )
            trials = _smoothed([scorer.trial(plan) for plan, _ in sampled], [time for _, time in sampled])
            compared = [scorer.probed(plan, time) for plan, time in rivals]
            found = found.adding(trials, compared)
        return found

    def apply(self, variant: Variant, builder: Builder) -> Variant:
        vit = variant.module
        return variant.with_vit(vit.reduced(vit.spec.reduction.model_copy(update=vars(self))))

    def words(self, builder: Builder) -> str:
        patches = _sizes(builder)[0]
        return f"on {np.mean([patches, *self.schedule]) / patches:.0%} of its tokens"

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.reducer})"


def _sizes(builder: Builder) -> tuple[int, int]:
    """The patches, and the blocks that can reduce them."""
    arch = builder.root.module.spec.architecture
    return arch.patches, arch.depth - 1


def _cut_of(plan: Plan) -> TokenReduction:
    cut = lever_in(plan, TokenReduction)
    assert cut is not None
    return cut


def _schedules(scorer: Scorer, fitted: Callable[[], Planner], start: Plan, reducers: list[str], aim: Aim) -> Any:
    """What `_searched` gives. Another budget keeps the first search's if they span it, or else its reducer."""

    def for_this_aim() -> Any:
        is_first = not scorer.guiding.has(key)
        first, rivals = scorer.guiding.listed(key, partial(_searched, scorer, fitted, start, reducers, aim))
        if is_first or (first and allows(first[0]) and not allows(first[-1]) and math.isinf(aim.time)):
            return first, rivals
        return _searched(scorer, fitted, start, [first[0][0] if first else reducers[0]], aim)[0], rivals

    def allows(cut: Timed) -> bool:
        return aim.allows(scorer.probe(with_lever(start, TokenReduction(cut[0], tuple(cut[1]))), timed=False))

    key = f"schedules for {start} of {reducers} at {scorer.batch}"
    if scorer.guiding.has(key):
        scorer.work.keeping(f"the token schedules that were found for {scorer.builder.in_words(start)}")
    return scorer.guiding.listed(f"{key} for {scorer.budget} and {aim}", for_this_aim)


def _searched(
    scorer: Scorer, fitted: Callable[[], Planner], start: Plan, reducers: list[str], aim: Aim
) -> tuple[list[Timed], list[Timed]]:
    """The reductions to keep, with their planned times. Then the reducers on one schedule, with their own."""
    planner, rivals = fitted(), list[Trial]()
    notice(f"Searching for how many tokens each block needs, for {scorer.builder.in_words(start)}")
    plans = _plans(planner, start, reducers[0])
    if plans and len(reducers) > 1:
        # Which reducer is best depends on how deep the cut is, so they meet at the edge.
        rivals = _compared(scorer, plans[max(scorer.count_allowed(plans, aim) - 1, 0)], planner.patches, reducers)
        # Their times differ by a few per cent, as timings do by chance, so time gets no more weight than this.
        best = min(rivals, key=lambda trial: trial.distortion * trial.time)
        plans = _plans(planner, start, _cut_of(best.plan).reducer)
    sampled = map(_cut_of, scorer.sampled_plans(plans, aim))
    return (
        [(cut.reducer, cut.schedule, planner.time(cut.schedule)) for cut in sampled],
        [(_cut_of(trial.plan).reducer, _cut_of(trial.plan).schedule, trial.time) for trial in rivals],
    )


def _fit_planner(scorer: Scorer, start: Plan, reducer: str, brief: bool) -> Planner:
    notice("Measuring what it costs to drop tokens at each block")
    patches, blocks = _sizes(scorer.builder)
    fewest, whole = REDUCERS[reducer].fewest, (patches,) * blocks
    probes = probe_schedules(patches, blocks, fewest)
    # These two are only timed: they show the reducer's own cost, and the cost that no reduction removes.
    extremes = [even_schedule(patches, blocks, left, fewest) for left in (1 - 2 * blocks / patches, -patches)]
    times, harms = dict[Schedule, float](), dict[Schedule, float]()
    for schedule in track(dict.fromkeys([*extremes, whole, *probes]), "Measuring blocks"):
        plan = with_lever(start, TokenReduction(reducer, schedule))
        times[schedule] = scorer.plan_time(
            plan, BRIEF_ROUNDS if brief else PROBE_ROUNDS * (4 if schedule in extremes else 1)
        )
        if schedule == whole or schedule in probes:
            harms[schedule] = _harm(scorer, plan)
    return Planner.fit(patches, {probe: harms[probe] - harms[whole] for probe in probes}, times)


def _harm(scorer: Scorer, plan: Plan) -> float:
    """A cut harms every target alike, so only the first to try it runs it."""
    builder, cut = scorer.builder, _cut_of(plan)

    def model() -> Run:
        return as_run(builder.on_device(plan), builder.device) if builder.works_on_gpu else builder.runtime(plan)

    key, images = f"cut {cut.reducer} {cut.schedule}", scorer.images[:PROBE_IMAGES]
    with showing_progress(False):
        outputs = scorer.work.outputs(key, images, model, PROBE_IMAGES if builder.works_on_gpu else scorer.batch, "")
    return scorer.distortion(outputs)


def _plans(planner: Planner, start: Plan, reducer: str) -> list[Plan]:
    """From mild to severe."""
    schedules = planner.schedules(REDUCERS[reducer].fewest)
    return [with_lever(start, TokenReduction(reducer, schedule)) for schedule in schedules]


def _compared(scorer: Scorer, plan: Plan, patches: int, reducers: list[str]) -> list[Trial]:
    trials = []
    for name in track(reducers, "Comparing ways to drop tokens"):
        schedule = feasible(patches, _cut_of(plan).schedule, REDUCERS[name].fewest)
        trials.append(scorer.probe(with_lever(plan, TokenReduction(name, schedule))))
    return trials


def _smoothed(trials: list[Trial], planned: list[float]) -> list[Trial]:
    """Neighbouring plans differ by less than one timing's noise, so each is averaged with the planner's fit."""
    ratios = [trial.time / time for trial, time in zip(trials, planned, strict=True)]
    return [
        replace(trial, time=trial.time * math.sqrt(statistics.median(ratios) / ratio))
        for trial, ratio in zip(trials, ratios, strict=True)
    ]
