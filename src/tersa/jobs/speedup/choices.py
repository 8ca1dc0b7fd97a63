"""The other models that this run could give, each with its bound and the options that get it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tersa.certify.budget import HIGHEST_LIMITS, Tolerance
from tersa.certify.evidence import Evidence
from tersa.certify.sequence import Tested, judged, passing, run_test
from tersa.jobs.speedup.candidates import Candidate, Stage, drafts_alone, one_stage
from tersa.jobs.speedup.finish import Finished, best_of, mean_time
from tersa.jobs.speedup.preparation import Job
from tersa.jobs.speedup.shipping import design_of
from tersa.measure.operations import count_parameters

OTHER_BUDGETS = {"A stricter budget": 0.5, "A wider budget": 2.0}  # times the loss that the user allows
WIDENINGS = 1.25 ** np.arange(32)
NO_DRAFT = {"draft": True, "fallback": True, "recover": None, "reducer": None}

Row = dict[str, Any]


@dataclass(frozen=True)
class Choices:
    job: Job
    evidence: Evidence
    candidates: list[Candidate]
    drafts: list[Stage]
    finished: Finished

    def rows(self) -> list[Row]:
        """From the slowest to the fastest. Speeds are over the original, and estimated but for the shipped model's."""
        scorer, request, shipped = self.job.scorer, self.job.request, self.finished.tested
        size = 4 * count_parameters(self.job.subject.original.spec) / 1e6
        original = {"name": "The original", "speedup": 1.0, "file_mb": size, "bound": None, "options": None}
        size = sum(map(len, self.finished.built.files.values())) / 1e6
        rows = [self.row("Shipped", shipped, None) | {"file_mb": size}]
        if request.fallback and not request.plain_int8 and (rounded := scorer.paying):
            name = f"Plain {request.target.rounding}"
            rows.append(self.within_some_budget(name, one_stage(scorer, [rounded]), NO_DRAFT | {"plain_int8": True}))
        if self.drafts and request.fallback:
            alone = drafts_alone(scorer, self.drafts)
            rows.append(self.within_some_budget("The draft alone", alone, {"fallback": False, "reducer": None}))
        if not request.min_speedup:
            rows += filter(None, (self.at_budget(name, factor) for name, factor in OTHER_BUDGETS.items()))
        return [original | {"at_least": False}, *sorted(rows, key=lambda row: row["speedup"])]

    def at_budget(self, name: str, factor: float) -> Row | None:
        """If every candidate passes a wider budget, its own search may well find a faster one."""
        tolerance = scaled(self.job.subject.tolerance, factor)
        if tolerance == self.job.subject.tolerance or not (passed := passing(self.candidates, self.under(tolerance))):
            return None
        exhausted = factor > 1 and passed[-1].candidate is self.candidates[-1]
        return self.row(name, best_of(passed), tolerance) | {"at_least": exhausted}

    def within_some_budget(self, name: str, candidates: list[Candidate], options: dict[str, Any]) -> Row:
        """The best of these within the user's budget or else, for the first, about the narrowest that it meets."""
        options = options | {"min_speedup": None}
        if passed := passing(candidates, self.evidence):
            return self.row(name, best_of(passed), options)
        outputs, route = candidates[0].answers(self.evidence.images)
        for factor in WIDENINGS:
            evidence = self.under(tolerance := scaled(self.job.subject.tolerance, factor))
            if (tested := judged(candidates[0], outputs, route, evidence)).holds and evidence.allows(
                candidates[0].mild
            ):
                return self.row(name, tested, options | tolerance)
        return self.row(name, run_test(candidates[0], self.evidence), None)

    def under(self, tolerance: Tolerance) -> Evidence:
        return replace(
            self.evidence, budget=self.job.subject.task.budget(tolerance, self.job.scorer.images.original, [])
        )

    def row(self, name: str, tested: Tested[Candidate], options: dict[str, Any] | None) -> Row:
        leading = tested.certificate.conditions[self.finished.leading].described()
        bound = None if tested.exact or not tested.certificate.finite else leading["bound"]
        speed = {"speedup": self.finished.estimated(mean_time(tested)), "at_least": False}
        size = self.file_mb(tested.candidate) if tested is not self.finished.tested else None
        return {"name": name, **speed, "file_mb": size, "bound": bound, "options": options}

    def file_mb(self, candidate: Candidate) -> float:
        def built() -> float:
            return sum(map(len, builder.build(design_of(builder, candidate)).files.values())) / 1e6

        builder = self.job.scorer.builder
        stages = [stage.description for stage in candidate.stages]
        return self.job.scorer.guiding.listed(f"size of {stages}", built)


def scaled(tolerance: Tolerance, factor: float) -> Tolerance:
    """Limits that allow so many times the loss, to two digits."""

    def limit(name: str, value: float) -> float:
        kept = name.startswith("min_")
        loss = min(float(f"{factor * (1 - value if kept else value):.2g}"), HIGHEST_LIMITS[name])
        return round(1 - loss, 6) if kept else loss

    return {name: limit(name, value) for name, value in tolerance.items()}
