"""Puts drafts of maps and values in order. Those show no confidence, so only the guards pass an image on."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, filterfalse
from typing import Any

import numpy as np

from tersa.certify.bounds import Certificate, Condition, student_bound
from tersa.certify.budget import EXACT, labelled
from tersa.jobs.speedup.candidates import Candidate, Stage, one_stage, plan_stage
from tersa.jobs.speedup.cascade.guards import FAMILIAR
from tersa.search.plan import only_rounds
from tersa.search.scorer import FASTER, Found, Scorer, Trial

GUARDED = 2 * (1 - FAMILIAR)  # about the share of the images that one guard or the other stops
TRULY_LOST = 0.25  # of what changes, as a guess where only the calibration set has labels
FLATTERED = 3.0  # of the budget: what a draft may seem to lose, as the original may have learnt the held-back images
SAFE = 0.7  # of the budget: a plan with a higher bound is not tested before a draft, as it may end the test
SURELY = 0.99
FALLBACK_SHARE = 0.5  # of the budget: the most that a rounded fallback may lose by itself


@dataclass(frozen=True)
class Forecast:
    """What the held-back images predict of the test."""

    scorer: Scorer
    labels: np.ndarray
    calibrating: int
    labelled: bool  # whether most of the calibration set is

    def drop(self, stage: Stage) -> Condition:
        """The budget's own condition, on as many images as will test it."""
        images = self.scorer.images
        drop = self.scorer.budget.conditions(images.original, stage.outputs(images), self.labels)[0]
        share = TRULY_LOST if self.labelled and labelled(self.labels).mean() <= 0.5 else 1
        return replace(drop, losses=np.resize(share * drop.losses, self.calibrating))

    def spent(self, stage: Stage) -> float:
        drop = self.drop(stage)
        return float(drop.losses.mean()) / max(drop.limit, EXACT)

    def is_promising(self, draft: Stage) -> bool:
        return self.spent(draft) <= (FLATTERED if self.labelled else 1)

    def passed_on(self, drafts: list[Stage]) -> float:
        """About the share of the images that the whole model will get."""
        return GUARDED if any(map(self.is_promising, drafts)) else 1

    def risk(self, candidate: Candidate) -> float:
        """Its bound, as a multiple of the budget. A draft that labels may certify is worth a try all the same."""
        first = candidate.stages[0]
        excess = self.drop(first).excess
        if not first.is_draft:
            return excess
        return min(excess, SAFE) if self.labelled or self.is_promising(first) else excess

    def slowest_first(self, drafts: list[Stage]) -> list[Stage]:
        """A larger draft is usually the safer. So few images overrule that only where a faster one is surely better."""

        def is_beaten(draft: Stage) -> bool:
            count = len(self.scorer.images)
            gaps = (losses[one][:count] - losses[draft][:count] for one in drafts if one.time < draft.time)
            return any(student_bound(gap, SURELY) < 0 for gap in gaps)

        losses = {one: self.drop(one).losses for one in drafts}
        return sorted(filterfalse(is_beaten, drafts), key=lambda one: -one.time)

    def fallback(self, found: Found) -> Stage:
        """The guards send it every unusual image, so it must be well within the budget by itself."""
        exact, *others = (plan_stage(self.scorer, one, in_cascade=True) for one in found.trials if _is_whole(one))
        return min([exact, *(one for one in others if self.spent(one) <= FALLBACK_SHARE)], key=lambda one: one.time)

    def with_labels(self, drafts: list[Stage], found: Found) -> dict[str, Any]:
        """For a report: the nearest draft, and how many labels would certify it if it is as good as the original.

        The spread of its changes stands in for that of its true losses.
        """
        images, draft = self.scorer.images, min(drafts, key=self.spent)
        budget, task, outputs = self.scorer.budget, self.scorer.builder.task, draft.outputs(images)
        conditions = budget.conditions(images.original, outputs, self.labels)
        coverage = task.coverage(budget, images.original, self.labels)
        present = np.flatnonzero(coverage.counts).tolist()
        conditions += coverage.conditions(present, images.original, outputs, self.labels)
        even = [replace(one, losses=(one.losses - one.losses.mean()) * (not one.counted)) for one in conditions]
        fewest, enough = (Certificate(even).images_needed(len(images), in_one_go) for in_one_go in (False, True))
        most = task.most_images
        return {
            "description": draft.description,
            "time": draft.time + GUARDED * (self.fallback(found).time if found.trials else 0),
            "figure": conditions[0].figure,
            "drop": float(conditions[0].losses.mean()),
            "fewest_labels": fewest,
            "labels": min(enough or most, most) if fewest and fewest <= most else None,
        }


def guarded_cascades(forecast: Forecast, found: Found, drafts: list[Stage], has_budget: bool) -> list[Candidate]:
    """The first is the exact plan. Each of the others is the safest that is faster than the one before."""

    def rank(candidate: Candidate) -> tuple[float, float]:
        return forecast.risk(candidate) * has_budget, forecast.spent(candidate.stages[0])

    fallback = forecast.fallback(found)
    exact, *plans = one_stage(forecast.scorer, found.pareto_front)
    cascades = [
        Candidate((one, fallback), (0.0,), one.time + GUARDED * fallback.time, forecast.spent(one))
        for one in forecast.slowest_first(drafts)
    ]
    ranks = [*map(rank, plans), *accumulate(map(rank, cascades), max)]
    order = [exact]
    for _, candidate in sorted(zip(ranks, plans + cascades, strict=True), key=lambda pair: pair[0]):
        if candidate.time <= FASTER * order[-1].time:
            order.append(candidate)
    return order


def _is_whole(trial: Trial) -> bool:
    return only_rounds(trial.plan) and math.isfinite(trial.distortion)
