"""Puts cascades in order, from the mildest to the fastest, by what the held-back images predict.

A trade-off, the time that a changed answer is worth, sets all of the thresholds. As it falls, the stages answer more.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations, product
from typing import NamedTuple, Self, cast

import numpy as np

from tersa.certify.budget import DecisionBudget
from tersa.certify.images import ImageSet
from tersa.jobs.speedup.candidates import Candidate, Stage, mean_time, plan_stage
from tersa.search.plan import only_rounds
from tersa.search.scorer import FASTER, Found, Scorer

TRADE_OFFS = np.geomspace(1e6, 1e-2, 400)
STAGE_PENALTY = 1.07  # a further stage must save this much time, for the size and the memory that it takes
FLOAT_PENALTY = 1.15  # likewise for the model's float32 weights, which are four times its int8 ones
OTHER_STAGES = 0.9  # of the time of the candidate before, as other stages err on other images and so may stop the test
MOST_DRAFTS = 2
FIRST_RISK = 0.02  # of the budget; each milder candidate would be one more chance to stop, and gain little
LABELLED_RISK = 0.5  # the same with labels. A few changes can all be losses by chance, where more would cancel.
HEAVY_TAILS = 1.5  # rounding and merging move a few logits much further than their mean error tells
BLUR = np.linspace(-1, 1, 32)  # so few images leave gaps among their margins, where a model would seem never to err


@dataclass(frozen=True)
class ErrorModel:
    """A stage changes an answer with probability exp(−margin / scale) / 2: the original's gap, with Laplace noise."""

    stage: Stage
    margins: np.ndarray
    scale: float

    @classmethod
    def fit(cls, stage: Stage, images: ImageSet, budget: DecisionBudget) -> Self:
        margins, backing = stage.margins(images), budget.gaps(images.original, stage.outputs(images))
        if not (passing := np.isfinite(margins)).any():
            return cls(stage, margins.repeat(len(BLUR)), math.inf)
        ours, theirs = margins[passing], backing[passing]
        slope = ours @ theirs / max(ours @ ours, np.finfo(float).tiny)
        noise = abs(theirs - slope * ours).mean() * (1 if stage.is_draft else HEAVY_TAILS)
        blurred = abs(margins[:, None] + np.quantile(ours, 0.15) * BLUR)
        blurred[~passing] = -np.inf
        return cls(stage, blurred.ravel(), float(noise / slope) if slope > 0 else math.inf)

    @cached_property
    def risks(self) -> np.ndarray:
        return np.exp(-np.maximum(self.margins, 0) / self.scale) / 2 if self.scale else np.zeros(len(self.margins))


class Option(NamedTuple):
    time: float  # with the penalties for its stages and its size
    candidate: Candidate


@dataclass(frozen=True)
class CascadeEstimate:
    """A candidate, with the stage that answers each image, and the chance that it changes the answer."""

    stages: tuple[Stage, ...]
    thresholds: tuple[float, ...]
    route: np.ndarray
    risks: np.ndarray

    @classmethod
    def alone(cls, errors: ErrorModel) -> Self:
        return cls((errors.stage,), (), np.zeros(len(errors.margins), np.int8), errors.risks)

    def behind(self, errors: ErrorModel, trade_off: float) -> "CascadeEstimate":
        """The new stage answers where its risk costs less than going on does."""
        least = errors.scale * math.log(trade_off / (2 * self.cost(trade_off)))
        threshold = float(np.float32(np.clip(least, 0, np.finfo(np.float32).max)))
        answers = errors.margins >= threshold
        route, risks = (self.route + 1) * ~answers, np.where(answers, errors.risks, self.risks)
        return CascadeEstimate((errors.stage, *self.stages), (threshold, *self.thresholds), route, risks)

    @property
    def size_penalty(self) -> float:
        return FLOAT_PENALTY if any(stage.precision == "fp32" for stage in self.stages) else 1.0

    @cached_property
    def time(self) -> float:
        return mean_time(self.stages, self.route)

    @property
    def penalized_time(self) -> float:
        return self.time * STAGE_PENALTY ** len(self.thresholds) * self.size_penalty

    def cost(self, trade_off: float) -> float:
        return self.penalized_time + trade_off * float(self.risks.mean())

    def option(self, allowed_changes: float) -> Option:
        spent = float(self.risks.mean()) / allowed_changes
        candidate = Candidate(self.stages, self.thresholds, self.time, spent, False, self.size_penalty)
        return Option(self.penalized_time, candidate)


def cascades(scorer: Scorer, found: Found, drafts: list[Stage], labelled: float) -> list[Candidate]:
    """The first is the exact plan. Each of the others is the safest that is clearly faster than the one before.

    `labelled` is the share of the calibration set that the folder labels.
    """
    budget, branches = cast(DecisionBudget, scorer.budget), scorer.builder.target.branches
    allowed = budget.allowed_changes(scorer.images.original)
    fit = partial(ErrorModel.fit, images=scorer.images, budget=budget)

    front = found.pareto_front
    whole = [trial for trial in found.trials if only_rounds(trial.plan) and math.isfinite(trial.distortion)]
    errors = {trial.plan: fit(plan_stage(scorer, trial, in_cascade=True)) for trial in (*front, *whole)}
    last = {plan: CascadeEstimate.alone(one) for plan, one in errors.items()}
    # A close call goes to a finer plan that only rounds. In the same precision, the two share their weights.
    pairs = [(one, finer) for one, finer in product(front, whole) if branches and finer.distortion < one.distortion]
    by_time = sorted(map(fit, drafts), key=lambda one: one.stage.time)
    most_drafts = MOST_DRAFTS if branches else 1
    chains = [chain for count in range(1, 1 + most_drafts) for chain in combinations(by_time, count)]

    options = [CascadeEstimate.alone(fit(plan_stage(scorer, trial))).option(allowed) for trial in front]
    # The guards send every unusual image to the fallback, so that must be within the budget by itself.
    # Slight rounding tips close calls both ways, so it loses far fewer answers than it changes.
    fallbacks = {last[trial.plan].stages: last[trial.plan] for trial in whole if trial.spent <= 1}
    for trade_off in TRADE_OFFS:
        checked = [last[finer.plan].behind(errors[one.plan], trade_off) for one, finer in pairs]
        fallbacks |= {one.stages: one for one in (*last.values(), *checked) if one.risks.mean() <= allowed}
        drafted = [_chained(chain, fallback, trade_off) for chain in chains for fallback in fallbacks.values()]
        options += [one.option(allowed) for one in (*checked, *drafted)]
    return _in_order(options, max(FIRST_RISK, LABELLED_RISK * labelled))


def share_passed_on(scorer: Scorer, drafts: list[Stage], labelled: int) -> float:
    """About the least share of the images that one of the drafts could leave to the fallback, within the budget.

    Labels show which changes are losses. Those cancel, until chance alone would fill the budget.
    """
    budget = cast(DecisionBudget, scorer.budget)
    allowed = budget.allowed_changes(scorer.images.original)
    changes, shares = max(allowed / 2, labelled * allowed**2), []
    for errors in (ErrorModel.fit(stage, scorer.images, budget) for stage in drafts):
        risks = np.sort(errors.risks[np.isfinite(errors.margins)])
        shares.append(1 - (risks.cumsum() <= changes * len(errors.margins)).sum() / len(errors.margins))
    return min(shares)


def _in_order(options: list[Option], first_risk: float) -> list[Candidate]:
    """Of those with little risk, only the fastest is tested, and the fastest that a small class would allow."""
    exact, *others = options
    mild = [one for one in others if one.candidate.mild and one.candidate.spent <= FIRST_RISK]
    safe = [one for one in others if one.candidate.spent <= first_risk]
    opening = [min(some, key=lambda one: one.time) for some in (mild, safe) if some]
    risky = [one for one in others if one.candidate.spent > first_risk]
    risky.sort(key=lambda one: (one.candidate.spent, one.time))
    order = [exact]
    for option in *opening, *risky:
        same_stages = option.candidate.stages == order[-1].candidate.stages
        if option.time <= (FASTER if same_stages else OTHER_STAGES) * order[-1].time:
            order.append(option)
    return [option.candidate for option in order]


def _chained(drafts: tuple[ErrorModel, ...], fallback: CascadeEstimate, trade_off: float) -> CascadeEstimate:
    for errors in reversed(drafts):
        fallback = fallback.behind(errors, trade_off)
    return fallback
