"""What a draft promises, and which of the search's candidates should take the images that it doubts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tersa.deploy.devices import as_run
from tersa.jobs.speedup.sample import Part
from tersa.jobs.speedup.search import Search, Trial, trial_key
from tersa.jobs.tasks.base import DecisionBudget

MOST_FALLBACKS, FEWEST_HARD = 3, 64
MILDER = 1.5  # times less distortion, from one fallback that is tried to the next
SPENDABLE = 0.6  # about the share of a budget that the threshold's margins leave
# A few changed answers decide the share at any one loss, so it is a mean over these multiples of the loss.
# They lean to the high side, as training has yet to come.
LOSS_MULTIPLES = np.geomspace(0.75, 4, 6)


class Observation(NamedTuple):
    """A draft on the calibration set."""

    logits: np.ndarray
    doubts: np.ndarray  # infinite where a guard stops it
    limited: Callable[[float], Any]  # the draft of a plan, which answers up to this doubt


@dataclass(frozen=True)
class Drafted:
    """A draft that has yet to get its threshold."""

    observe: Callable[[Part, np.ndarray], Observation]  # from images, and the original's outputs for them
    time: float  # as a multiple of the baseline's
    fallbacks: list[Trial]  # the most promising first
    about: dict[str, Any]  # for the report


@dataclass(frozen=True)
class Prospects:
    """`logits` are a draft's on the first of the images, and `time` is a multiple of the baseline's."""

    search: Search
    budget: DecisionBudget
    images: Part
    original: np.ndarray
    slowest: float  # the most that an image which falls back may take

    def promise(self, logits: np.ndarray, time: float) -> float:
        """The mean time that it is expected to give."""
        return min(
            self.mean_time(logits, time, trial.time, self.expected_drop(trial)) for trial in self.fallbacks(time)
        )

    def fallbacks(self, draft_time: float) -> list[Trial]:
        """Those that keep the slow case short, if any within the budget does."""
        within = list(filter(self.search.within, self.search.frontier))
        quick = [trial for trial in within if draft_time + trial.time <= self.slowest]
        return quick or [min(within, key=lambda trial: trial.time)]

    def ranked(self, logits: np.ndarray, time: float, key: str) -> list[Trial]:
        """A faster fallback leaves the draft less of the budget. Each is scored on the images that it would get."""
        search, spaced = self.search, list[Trial]()
        for trial in sorted(self.fallbacks(time), key=lambda trial: trial.time):
            if len(spaced) < MOST_FALLBACKS and (not spaced or trial.distortion < spaced[-1].distortion / MILDER):
                spaced.append(trial)
        hard = np.argsort(self.budget.doubts(logits))[::-1][: max(len(logits) // 4, FEWEST_HARD)].tolist()

        def mean_time(trial: Trial) -> float:
            outputs = (original := self.original[: len(logits)]).copy()
            outputs[hard] = search.store.array(
                search.backend.key(f"hard {key} {trial_key(trial.plan)}"),
                lambda: self.images.subset(hard).outputs(
                    as_run(search.backend.build(trial.plan)), 8, "Scoring a fallback"
                ),
            )
            # A few changed answers decide the measured drop, so the search's steadier estimate counts too.
            drop = (self.budget.losses(original, outputs).mean() + self.expected_drop(trial)) / 2
            return self.mean_time(logits, time, trial.time, drop)

        return sorted(spaced, key=mean_time) if len(spaced) > 1 else spaced

    def expected_drop(self, fallback: Trial) -> float:
        """It errs on the hard images, which are those that it gets, so all of its drop counts."""
        return SPENDABLE * self.budget.max_drop * fallback.spent

    def mean_time(self, logits: np.ndarray, time: float, fallback_time: float, fallback_drop: float) -> float:
        losses = self.budget.losses(self.original[: len(logits)], logits)
        risks = losses[np.argsort(self.budget.doubts(logits))].cumsum() / len(losses)
        left = SPENDABLE * self.budget.max_drop - fallback_drop
        return time + fallback_time * float((risks > left * LOSS_MULTIPLES[:, None]).mean())
