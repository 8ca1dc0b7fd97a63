"""A candidate is a whole model: a list of stages, each of which answers the images that it is sure of."""

from collections.abc import Callable
from dataclasses import dataclass, field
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

    @property
    def is_draft(self) -> bool:
        return isinstance(self.model, Variant)


@dataclass(frozen=True)
class Candidate:
    stages: tuple[Stage, ...]  # any drafts, a plan, and perhaps one that only rounds; or one draft alone
    thresholds: tuple[float, ...]  # for each stage but the last, the least margin at which it answers
    time: float  # the mean that the held-back images predict
    spent: float  # the share of the budget that they predict
    reduced_decoding: bool = False
    size_penalty: float = 1.0  # the factor by which its time counts for more, for the size of its file

    @property
    def exact(self) -> bool:
        return all(stage.exact for stage in self.stages) and not self.reduced_decoding

    @property
    def mild(self) -> bool:
        return all(stage.mild for stage in self.stages)

    @property
    def has_fallback(self) -> bool:
        return not self.stages[-1].is_draft

    def answers(self, images: ImageSet) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and the stage that gave each. A stage runs only on the images that reach it."""
        images = images.decoded(self.reduced_decoding)
        outputs, route = np.empty_like(images.original), np.zeros(len(images), np.int64)
        for number, stage in enumerate(self.stages):
            if len(reached := np.flatnonzero(route == number)):
                outputs[reached] = stage.outputs(images[reached])
                if number < len(self.thresholds):
                    route[reached] += ~(stage.margins(images[reached]) >= self.thresholds[number])
        return outputs, route

    def mean_time(self, route: np.ndarray) -> float:
        return float(np.cumsum([stage.time for stage in self.stages])[route].mean())

    @property
    def plan(self) -> Plan | None:
        """That of the first stage after the drafts."""
        return next((stage.model for stage in self.stages if not isinstance(stage.model, Variant)), None)


def plan_stage(scorer: Scorer, trial: Trial, in_cascade: bool = False) -> Stage:
    """Turns a plan that was tried into a stage. In a cascade, it is timed one image at a time."""

    def margins(images: ImageSet) -> np.ndarray:
        logits = outputs(images)
        return cast(DecisionBudget, scorer.budget).gaps(logits, logits)

    outputs = partial(scorer.outputs, trial.plan)
    time = scorer.plan_time(trial.plan, batch=1) if in_cascade and scorer.batch > 1 else trial.time
    plan, builder = trial.plan, scorer.builder
    mild, precision = only_rounds(plan) or trial.spent <= MILD, builder.precision(plan)
    return Stage(plan, builder.in_words(plan), time, outputs, margins, {}, plan == builder.exact, mild, precision)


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
