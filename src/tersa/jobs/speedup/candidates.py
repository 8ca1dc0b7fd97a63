"""A candidate is a whole model: a list of stages, each of which answers the images that it is sure of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np

from tersa.certify.budget import DecisionBudget
from tersa.certify.classes import MILD
from tersa.certify.images import ImageSet
from tersa.models.runtime import Precision
from tersa.search.plan import Plan, only_rounds
from tersa.search.scorer import Scorer, Trial
from tersa.targets.design import Variant

SMALL_CALL = 2  # images, whose time is nearly all that of the call itself


@dataclass(frozen=True, eq=False)
class Stage:
    model: Plan | Variant  # a form of the whole model, or a draft
    description: str
    time: float  # per image, as a multiple of the exact plan's
    outputs: Callable[[ImageSet], np.ndarray]
    margins: Callable[[ImageSet], np.ndarray]  # how sure it is of each image; minus infinity where a guard stops it
    facts: dict[str, Any] = field(default_factory=dict)  # of a draft, for the report
    exact: bool = False  # whether it is the original, up to rounding
    mild: bool = False  # whether it is the whole model, with few of its tokens dropped
    precision: Precision | None = None  # of a form of the whole model
    batch: int = 1  # whose images it gets in one call, if they reach it
    overhead: float = 0.0  # the part of `time` that such a call takes, however few they are

    @property
    def is_draft(self) -> bool:
        return isinstance(self.model, Variant)

    def time_for(self, share: float) -> float:
        """Its mean time over all images, if this share of them reaches it."""
        return (self.time - self.overhead) * share + self.overhead * (1 - (1 - share) ** self.batch)


def mean_time(stages: Sequence[Stage], route: np.ndarray) -> float:
    """`route` has the stage that answers each image."""
    return float(sum(stage.time_for((route >= number).mean()) for number, stage in enumerate(stages)))


def stage_times(scorer: Scorer, times_at: Callable[[int], list[float]]) -> list[dict[str, Any]]:
    """The fields that describe each stage's time in a cascade, from a function that times them at a batch size."""
    if not scorer.builder.target.gathers or (batch := scorer.batch) <= SMALL_CALL:
        return [{"time": time} for time in times_at(1)]
    return [
        {"time": time, "batch": batch, "overhead": min(time, small * SMALL_CALL / batch)}
        for time, small in zip(times_at(batch), times_at(SMALL_CALL), strict=True)
    ]


@dataclass(frozen=True)
class Candidate:
    stages: tuple[Stage, ...]  # any drafts, a plan, and perhaps one that only rounds; or one draft alone
    thresholds: tuple[float, ...]  # for each stage but the last, the least margin at which it answers
    time: float  # the mean that the held-back images predict
    spent: float  # the share of the budget that they predict
    fast_decoding: bool = False
    size_penalty: float = 1.0  # the factor by which its time counts for more, for the size of its file

    @property
    def exact(self) -> bool:
        return all(stage.exact for stage in self.stages) and not self.fast_decoding

    @property
    def mild(self) -> bool:
        return all(stage.mild for stage in self.stages)

    @property
    def has_fallback(self) -> bool:
        return not self.stages[-1].is_draft

    def is_only(self, plan: Plan | None) -> bool:
        return len(self.stages) == 1 and self.plan == plan

    def answers(self, images: ImageSet) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and the stage that gave each. A stage runs only on the images that reach it."""
        images = images.decoded(self.fast_decoding)
        outputs, route = np.empty_like(images.original), np.zeros(len(images), np.int64)
        for number, stage in enumerate(self.stages):
            if len(reached := np.flatnonzero(route == number)):
                outputs[reached] = stage.outputs(images[reached])
                if number < len(self.thresholds):
                    route[reached] += ~(stage.margins(images[reached]) >= self.thresholds[number])
        return outputs, route

    def mean_time(self, route: np.ndarray) -> float:
        return mean_time(self.stages, route)

    @property
    def plan(self) -> Plan | None:
        """That of the first stage after the drafts."""
        return next((stage.model for stage in self.stages if not isinstance(stage.model, Variant)), None)


def plan_stage(scorer: Scorer, trial: Trial, in_cascade: bool = False) -> Stage:
    """Turns a plan that was tried into a stage."""

    def margins(images: ImageSet) -> np.ndarray:
        logits = outputs(images)
        return cast(DecisionBudget, scorer.budget).gaps(logits, logits)

    def times_at(batch: int) -> list[float]:
        return [trial.time if batch == scorer.batch else scorer.plan_time(plan, batch=batch)]

    plan, builder = trial.plan, scorer.builder
    outputs, mild = partial(scorer.outputs, plan), only_rounds(plan) or trial.spent <= MILD
    words, precision = builder.in_words(plan), builder.precision(plan)
    stage = Stage(plan, words, trial.time, outputs, margins, {}, plan == builder.exact, mild, precision)
    return replace(stage, **stage_times(scorer, times_at)[0]) if in_cascade else stage


def one_stage(scorer: Scorer, pareto_front: list[Trial]) -> list[Candidate]:
    """Makes a candidate of each plan alone."""
    return [Candidate((plan_stage(scorer, trial),), (), trial.time, trial.spent) for trial in pareto_front]


def drafts_alone(scorer: Scorer, drafts: list[Stage]) -> list[Candidate]:
    """The nearest to the original comes first."""
    images = scorer.images
    ordered = sorted(drafts, key=lambda stage: scorer.distortion(stage.outputs(images)))
    return [
        Candidate((one,), (), one.time, scorer.budget.spent(images.original, one.outputs(images))) for one in ordered
    ]
