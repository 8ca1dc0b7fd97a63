"""`--recover`: narrows the heads, distils, and searches the deeper cuts that this makes room for."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tersa.data.stream import Picture
from tersa.errors import TersaError
from tersa.jobs.speedup.backends import Plan
from tersa.jobs.speedup.recovery.distil import Lesson, distil
from tersa.jobs.speedup.recovery.narrow import Narrowing
from tersa.jobs.speedup.search import Search, Trial
from tersa.jobs.train.cluster import Cluster
from tersa.models.spec import Reduction
from tersa.models.vit import ViT
from tersa.progress import notice

REACH = 1.4  # it trains for a cut that spends the budget this many times, which distillation can about make up for
NARROWING_SHARE = 0.15  # of that; beyond it, tokens are the cheaper thing to lose
NARROWING_IMAGES, PROBE_IMAGES = 128, 32
SPREAD = 2  # rungs to either side of the one that it trains for
SEARCH_SHARE = 0.05  # of the time, kept for the search that follows


@dataclass(frozen=True)
class Recovery:
    search: Search
    spare: list[Picture]  # the user's images that neither steer nor check
    cluster: Cluster
    seed: int

    def run(self, minutes: float) -> dict[str, Any]:
        """Adds candidates to the search, and says what was done."""
        search, deadline = self.search, time.monotonic() + 60 * minutes * (1 - SEARCH_SHARE)
        cuts = [trial for trial in search.frontier if trial.plan.reduction.schedule and 0 < trial.spent < np.inf]
        if not any(trial.spent <= 3 * REACH for trial in cuts):
            raise TersaError("No cut comes near the budget, so distillation could not bring one within it.")
        edge = min(cuts, key=lambda trial: (max(trial.spent, 1), trial.time))
        rungs = search.rungs(edge.plan.precision, str(edge.plan.reduction.reducer))
        same_ladder = [trial for trial in cuts if trial.plan in rungs]
        aim = _rung_that_spends(REACH * (1 - NARROWING_SHARE), same_ladder, rungs)
        # Images that it trains on cannot judge it. With spare ones, all of the search's can.
        judges = len(search.images) if len(self.spare) >= len(search.images) else len(search.images) // 3
        pictures = [*self.spare, *search.images.pictures[judges:]]
        allowance = self.allowance(same_ladder, judges)

        notice("Narrowing the attention heads")
        student = self.narrowed(rungs[aim], REACH * NARROWING_SHARE * allowance)
        notice(f"Distilling on {len(pictures)} images, with {judges} others to judge by")
        reductions = [rungs[min(max(aim + offset, 0), len(rungs) - 1)].reduction for offset in (-SPREAD, 0, SPREAD)]
        lesson = Lesson(
            search.backend.vit, student, reductions, pictures, search.images[:judges], search.original[:judges]
        )
        student, views = distil(lesson, self.cluster, max(deadline - time.monotonic(), 1), self.seed)
        student.spec = student.spec.model_copy(update={"fitted": True})
        search.backend.weights["distilled"] = student

        def judged(plan: Plan) -> Trial:
            # On so few images only the distortion is steady, so it is read against the earlier trials on the same ones.
            trial = search.measure(plan, judges, rounds=12)
            spent = trial.distortion / allowance
            return replace(trial, spent=spent, distortion=spent * edge.distortion / edge.spent)

        search.climb([replace(rung, weights="distilled") for rung in rungs], judged)
        widths = [list(pair) for pair in student.spec.architecture.head_widths]
        return {"minutes": minutes, "images": len(pictures), "judges": judges, "views": views, "head_widths": widths}

    def allowance(self, trials: list[Trial], count: int) -> float:
        """The distortion, on the search's first `count` images, at which the budget runs out."""
        nearest = sorted(trials, key=lambda trial: abs(np.log(trial.spent)))[:3]
        original, distortion = self.search.original[:count], self.search.budget.distortion
        return max(
            float(np.mean([distortion(original, trial.outputs[:count]) / trial.spent for trial in nearest])), 1e-12
        )

    def narrowed(self, plan: Plan, distortion: float) -> ViT:
        """As narrow as this much distortion allows."""
        search, cluster, backend = self.search, self.cluster, self.search.backend
        images = search.images[-NARROWING_IMAGES:]
        narrowing = Narrowing(
            backend.model(plan).to(cluster.device),
            (torch.from_numpy(pixels).to(cluster.device) for pixels in images.batches(4, "Measuring the heads")),
            cluster.autocast(cluster.best_precision()),
        )
        # The predicted costs rank the steps, but run low, so one measurement sets their scale.
        probe = len(narrowing.steps) // 6
        backend.weights["narrowed"] = narrowing.applied(backend.vit, probe)
        measured = search.measure(Plan("fp32", Reduction(), "narrowed"), PROBE_IMAGES, rounds=1).distortion
        affordable = narrowing.costs * measured <= distortion * narrowing.costs[probe]
        del backend.weights["narrowed"]
        return narrowing.applied(backend.vit, int(affordable.sum()) - 1 if probe else 0)


def _rung_that_spends(share: float, trials: list[Trial], rungs: list[Plan]) -> int:
    """By interpolation between the rungs that were tried."""
    tried = sorted(trials, key=lambda trial: rungs.index(trial.plan))
    spent = np.maximum.accumulate([trial.spent for trial in tried])
    return round(np.interp(np.log(share), np.log(spent), [rungs.index(trial.plan) for trial in tried]))
