"""Searches the target's levers, for as long as that can still pay, and puts the candidates in order."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tersa.jobs.speedup.candidates import Candidate, Stage, drafts_alone, one_stage
from tersa.jobs.speedup.cascade.guarded import Forecast, guarded_cascades
from tersa.jobs.speedup.cascade.order import cascades, share_passed_on
from tersa.jobs.speedup.decoding import with_fast_decoding
from tersa.progress import notice
from tersa.search.scorer import Aim, Found, Scorer

DECISION_AIM = 2.0  # the share of the budget that the search goes up to; labels or a later stage can make up for some
NOISE = 0.85  # an estimated speed and a measured one differ by about this factor
FEW_PASSED_ON = 0.03  # of the images; for so few, a faster fallback would save next to nothing
SOME_PASSED_ON = 0.5


@dataclass(frozen=True)
class Scope:
    """What the search may try."""

    aim: Aim
    hopeless: bool  # whether the images could not certify even a model that changes nothing
    one_stage: bool
    fallback: bool
    has_budget: bool  # and not a speed in its place
    labelled: int  # about how many calibration images the folder labels, where a changed answer need not be lost
    calibrating: int
    labels: np.ndarray  # of the held-back images
    only_rounds: bool = False

    def forecast(self, scorer: Scorer) -> Forecast:
        return Forecast(scorer, self.labels, self.calibrating, 2 * self.labelled > self.calibrating)


def search(scorer: Scorer, scope: Scope, drafts: list[Stage]) -> Found:
    """Finds forms of the whole model. Each lever adds its own to those of the levers before it."""
    if (scope.hopeless and not drafts) or not scope.fallback:
        return Found((scorer.exact,) if scope.fallback else ())
    if scope.only_rounds:
        return Found((scorer.exact, *scorer.roundings[:1]))
    found = Found((scorer.exact, *scorer.roundings))
    decides, passed_on = scorer.builder.task.decides, 1.0
    if drafts and scope.has_budget and decides:
        passed_on = share_passed_on(scorer, drafts, scope.labelled)
    elif drafts and scope.has_budget:
        passed_on = scope.forecast(scorer).passed_on(drafts)
    if few := passed_on <= FEW_PASSED_ON:
        notice("A draft should answer nearly every image, so the fallback is only rounded")
    if (few and not decides) or scope.hopeless:
        return found
    close_calls = decides and not scope.one_stage and scorer.builder.target.branches
    aim = replace(scope.aim, brief=passed_on <= SOME_PASSED_ON, close_calls=close_calls)
    for lever in scorer.builder.levers:
        if lever.precision or not (few or lever.lossless):
            found = lever.search(scorer, found, aim)
    return found


def order(scorer: Scorer, scope: Scope, found: Found, drafts: list[Stage]) -> list[Candidate]:
    """The candidates, from the mildest to the fastest. With no plan to fall back on, each is a draft alone."""
    decides = scorer.builder.task.decides
    if not found.trials:
        candidates = drafts_alone(scorer, drafts)
    elif drafts and not decides:
        candidates = guarded_cascades(scope.forecast(scorer), found, drafts, scope.has_budget)
    elif scope.one_stage or scope.hopeless or not decides:
        candidates = one_stage(scorer, found.pareto_front)
    else:
        candidates = cascades(scorer, found, drafts, scope.labelled / scope.calibrating)
    if scorer.builder.target.rounds_the_baseline and found.trials[1:] and math.isfinite(found.trials[1].spent):
        candidates = _with_the_baseline(candidates, *one_stage(scorer, [found.trials[1]]))
    return with_fast_decoding(candidates, scorer) if scope.has_budget and not scope.hopeless else candidates


def _with_the_baseline(candidates: list[Candidate], rounded: Candidate) -> list[Candidate]:
    """The model as the baseline rounds it is tested second, so that it can ship if nothing beats that."""
    exact, *others = candidates
    return [exact, rounded, *(one for one in others if not one.is_only(rounded.plan))]
