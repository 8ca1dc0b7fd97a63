"""Chooses what goes to the check, on the calibration set, which neither the search nor the draft's training saw."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from tersa.deploy.devices import as_run
from tersa.jobs.speedup.draft.fallbacks import Drafted, Observation
from tersa.jobs.speedup.sample import Part
from tersa.jobs.speedup.search import Search, Trial, trial_key
from tersa.jobs.tasks.base import DecisionBudget
from tersa.measure.risk import conformal_threshold
from tersa.models.finite import is_finite
from tersa.progress import notice

PAYS = 0.95  # a draft must take this share of the time at most, to be worth a time that depends on the image
FALLBACKS_TRIED = 2
# A fallback that has spent most of the budget on the calibration set leaves the draft too little.
ROOMY = 0.25
AIMS = 0.97, 0.9, 0.8  # of the time that --min-speedup allows; each is tried if the one before measures too slow


@dataclass
class Selection:
    search: Search
    images: Part
    original: np.ndarray
    draft: Drafted | None

    def within_budget(self) -> Iterator[Trial]:
        """The fastest first."""
        plain = filter(self.holds, self.search.candidates())
        if self.draft and (cascade := self.fastest_cascade()):
            if cascade.time < PAYS * next(self.search.candidates()).time:
                yield cascade
            elif cascade.time < PAYS * (first := next(plain)).time:
                yield from (cascade, first)
            else:
                yield first
        yield from plain

    def fast_enough(self, time: float) -> Iterator[Trial]:
        """The most accurate model that takes this time at most; then faster ones, in case it measures slower."""
        tried = set()
        for aim in AIMS:
            self.search.reach(aim * time)
            quick = [trial for trial in self.search.frontier if trial.time <= aim * time and trial.distortion < np.inf]
            options = sorted(quick, key=lambda trial: trial.distortion)[:1]
            if self.draft:
                mildest = sorted(self.draft.fallbacks, key=lambda trial: trial.distortion)[0]
                fallbacks = {trial.plan: trial for trial in (mildest, self.draft.fallbacks[0])}
                options += filter(None, (self.cascade_in(aim * time, trial) for trial in fallbacks.values()))
            if options and (best := min(options, key=self.drop) if self.draft else options[0]).plan not in tried:
                tried.add(best.plan)
                yield best
        if not tried:
            fastest = min(trial.time for trial in self.search.frontier)
            if self.draft:
                fallback = min(trial.time for trial in self.draft.fallbacks)
                fastest = min(fastest, self.draft.time + float(np.isinf(self.doubts).mean()) * fallback)
            notice(f"The fastest model found has {AIMS[0] * time / fastest:.0%} of the speed asked for", always=True)

    def holds(self, trial: Trial) -> bool:
        if not self.images or trial is self.search.frontier[0]:
            return True
        outputs, budget = self.outputs(trial), self.search.budget
        if is_finite(outputs) and budget.holds(budget.quality(self.original, outputs, self.images.labels)):
            return True
        notice("The budget broke on the calibration set; trying a milder model")
        return False

    def fastest_cascade(self) -> Trial | None:
        assert self.draft is not None
        options, drafted = [], self.budget.losses(self.original, self.observed.logits)
        fallback, worst = self.draft.fallbacks[0], self.budget.worst_loss(self.original)
        for _ in range(FALLBACKS_TRIED):
            losses = self.budget.losses(self.original, self.outputs(fallback))
            if (
                threshold := conformal_threshold(self.doubts, drafted, losses, self.budget.max_drop, worst)
            ) is not None:
                options.append(self.cascade(fallback, threshold))
            milder = [trial for trial in self.draft.fallbacks if trial.distortion < fallback.distortion]
            if (options and losses.mean() <= ROOMY * self.budget.max_drop) or not milder:
                break
            fallback = milder[0]
        return min(options, key=lambda trial: trial.time, default=None)

    def cascade_in(self, time: float, fallback: Trial) -> Trial | None:
        """The one whose draft answers the fewest images, for a mean time this short."""
        assert self.draft is not None
        answered = int(np.ceil(len(self.doubts) * (1 - (time - self.draft.time) / fallback.time)))
        if not 0 < answered <= np.isfinite(self.doubts).sum():
            return None
        return self.cascade(fallback, float(np.sort(self.doubts)[answered - 1]))

    def cascade(self, fallback: Trial, threshold: float) -> Trial:
        """Its outputs are on the calibration set."""
        assert self.draft is not None
        drafted = self.doubts <= threshold
        trial = replace(
            fallback,
            plan=replace(fallback.plan, draft=self.observed.limited(threshold)),
            time=self.draft.time + (1 - drafted.mean()) * fallback.time,
            outputs=np.where(drafted[:, None], self.observed.logits, self.outputs(fallback)),
        )
        share = f"{trial.time:.0%} of {self.search.backend.baseline.precision}'s time"
        notice(f"The draft can answer {drafted.mean():.0%} of the calibration set, for {share}")
        return trial

    def drop(self, trial: Trial) -> float:
        return float(
            self.budget.losses(self.original, trial.outputs if trial.plan.draft else self.outputs(trial)).mean()
        )

    def outputs(self, trial: Trial) -> np.ndarray:
        """Of a model with no draft."""
        search = self.search
        return search.store.array(
            search.backend.key(f"calibration {trial_key(trial.plan)}"),
            lambda: self.images.outputs(as_run(search.backend.build(trial.plan)), search.batch, "Calibrating"),
        )

    @property
    def budget(self) -> DecisionBudget:
        return cast(DecisionBudget, self.search.budget)  # asked for only where there is a draft

    @cached_property
    def observed(self) -> Observation:
        assert self.draft is not None
        return self.draft.observe(self.images, self.original)

    @property
    def doubts(self) -> np.ndarray:
        return self.observed.doubts
