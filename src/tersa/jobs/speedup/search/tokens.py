"""The search for a ViT: its precision, its reducer, and how many tokens each block keeps."""

import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from tersa.deploy.folder import Precision
from tersa.jobs.speedup.backends.base import TOKEN_REDUCTION, Plan
from tersa.jobs.speedup.backends.vit import ViTBackend
from tersa.jobs.speedup.search.schedules import Planner, even_schedule, probe_schedules
from tersa.jobs.speedup.search.scorer import FASTER, PROBE_IMAGES, Aim, Found, Scorer, Trial
from tersa.models.schedules import Schedule, feasible
from tersa.models.spec import Reduction
from tersa.nn.reducers import REDUCERS
from tersa.progress import notice, showing_progress, track

# The first is the one to beat. The rest need training, or save no more time than `topk`.
SEARCHED_REDUCERS = ["peaks", "ward", "tome", "evit", "topk"]
MAX_ROUNDING_DISTORTION = 0.01  # a distortion from rounding that would hide the effect of a cut


def search_tokens(scorer: Scorer, aim: Aim, reducer: str | None) -> Found:
    """Tries each precision, and a few token schedules from mild to severe."""
    backend, reducers = scorer.backend, [reducer] if reducer else SEARCHED_REDUCERS
    assert isinstance(backend, ViTBackend)
    exact, rounded = scorer.trial(backend.exact), scorer.trial(backend.baseline)
    trials, compared = [exact, rounded], list[Trial]()
    if TOKEN_REDUCTION in backend.inapplicable():
        return Found(trials, rounded)

    faster = rounded.time <= FASTER * exact.time
    precisions: list[Precision] = [rounded.plan.precision] if faster and aim.allows(rounded) else []
    if not (precisions and rounded.spent <= aim.spent / 2):
        precisions.append("fp32")
    # Harm is measured where it is cheapest, unless that precision's rounding hides it.
    probed = rounded if faster and rounded.distortion < MAX_ROUNDING_DISTORTION else exact
    arch = backend.vit.spec.architecture
    planner = cache(partial(_fit_planner, scorer, arch.patches, arch.depth - 1, reducers[0], probed.plan.precision))
    for precision in precisions:
        key = f"schedules in {precision} of {reducers} at {scorer.batch} for {scorer.budget} and {aim}"
        if scorer.guiding.has(key):
            scorer.work.keeping(f"the token schedules that were found for {precision}")
        sampled, rivals = (
            [(Plan(precision, Reduction(**reduction)), time) for reduction, time in plans]
            for plans in scorer.guiding.listed(key, partial(_searched, scorer, planner, precision, reducers, aim))
        )
        trials += _smoothed([scorer.trial(plan) for plan, _ in sampled], [time for _, time in sampled])
        compared += [scorer.scored(plan, scorer.images[:PROBE_IMAGES], time) for plan, time in rivals]
    return Found(trials, rounded, compared)


def _searched(
    scorer: Scorer, fitted: Callable[[], Planner], precision: Precision, reducers: list[str], aim: Aim
) -> list[list[tuple[dict[str, Any], float]]]:
    """The reductions to keep, with their planned times. Then the reducers on one schedule, with their own."""
    planner, rivals = fitted(), list[Trial]()
    notice(f"Searching for how many tokens each block needs in {precision}")
    plans = _plans(planner, precision, reducers[0])
    if plans and len(reducers) > 1:
        # Which reducer is best depends on how deep the cut is, so they meet at the edge.
        rivals = _compared(scorer, plans[max(scorer.count_allowed(plans, aim) - 1, 0)], planner.patches, reducers)
        # Their times differ by a few per cent, as timings do by chance, so time gets no more weight than this.
        best = min(rivals, key=lambda trial: trial.distortion * trial.time)
        plans = _plans(planner, precision, str(best.plan.reduction.reducer))
    return [
        [
            (plan.reduction.model_dump(), planner.time(plan.reduction.schedule))
            for plan in scorer.sampled_plans(plans, aim)
        ],
        [(trial.plan.reduction.model_dump(), trial.time) for trial in rivals],
    ]


def _fit_planner(scorer: Scorer, patches: int, blocks: int, reducer: str, precision: Precision) -> Planner:
    notice("Measuring what it costs to drop tokens at each block")
    fewest, whole = REDUCERS[reducer].fewest, (patches,) * blocks
    probes = probe_schedules(patches, blocks, fewest)
    # These two are only timed: they show the reducer's own cost, and the cost that no reduction removes.
    extremes = [even_schedule(patches, blocks, left, fewest) for left in (1 - blocks / patches, -patches)]
    times, harms = dict[Schedule, float](), dict[Schedule, float]()
    for schedule in track(dict.fromkeys([*extremes, whole, *probes]), "Measuring blocks"):
        plan = Plan(precision, Reduction(reducer=reducer, schedule=schedule))
        times[schedule] = scorer.plan_time(plan, rounds=24 if schedule in extremes else 6)
        if schedule == whole or schedule in probes:
            # A cut harms every target alike, so only the first to try it scores it.
            key, images = f"cut {reducer} {schedule}", scorer.images[:PROBE_IMAGES]
            with showing_progress(False):
                outputs = scorer.work.outputs(key, images, partial(scorer.built, plan), scorer.batch, "")
            harms[schedule] = scorer.distortion(outputs)
    return Planner.fit(patches, {probe: harms[probe] - harms[whole] for probe in probes}, times)


def _plans(planner: Planner, precision: Precision, reducer: str) -> list[Plan]:
    """From mild to severe."""
    schedules = planner.schedules(REDUCERS[reducer].fewest)
    return [Plan(precision, Reduction(reducer=reducer, schedule=schedule)) for schedule in schedules]


def _compared(scorer: Scorer, plan: Plan, patches: int, reducers: list[str]) -> list[Trial]:
    trials = []
    for name in track(reducers, "Comparing ways to drop tokens"):
        schedule = feasible(patches, plan.reduction.schedule, REDUCERS[name].fewest)
        trials.append(scorer.probe(replace(plan, reduction=Reduction(reducer=name, schedule=schedule))))
    return trials


def _smoothed(trials: list[Trial], planned: list[float]) -> list[Trial]:
    """Neighbouring plans differ by less than one timing's noise, so each is averaged with the planner's fit."""
    ratios = [trial.time / time for trial, time in zip(trials, planned, strict=True)]
    return [
        replace(trial, time=trial.time * math.sqrt(statistics.median(ratios) / ratio))
        for trial, ratio in zip(trials, ratios, strict=True)
    ]
