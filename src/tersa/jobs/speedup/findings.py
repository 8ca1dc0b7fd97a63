"""Gathers what a search found into the report's figures and pictures."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tersa.data.dataset import UNLABELLED
from tersa.jobs.speedup.backends import DRAFT, TOKEN_REDUCTION, Plan
from tersa.jobs.speedup.coverage import Coverage
from tersa.jobs.speedup.draft.findings import DraftFindings
from tersa.jobs.speedup.sample import FEWEST_TO_CHECK, Sample
from tersa.jobs.speedup.search import HARDLY_FASTER, Search, Trial
from tersa.jobs.speedup.tiers import Tier
from tersa.jobs.speedup.verify import ORIGINAL, SLOW_CASE, Verified, Verifier
from tersa.jobs.tasks.base import InferenceTask, Quality
from tersa.measure.intervals import share_estimate
from tersa.report.frame import REPORT_VERSION, Report
from tersa.report.speedup import Pictures, verdict

TOKEN_PICTURES, CHANGED_PICTURES, PATH_PICTURES = 4, 24, 8


@dataclass(frozen=True)
class Findings:
    tier: Tier
    task: InferenceTask
    sample: Sample
    coverage: Coverage
    search: Search
    verifier: Verifier
    verified: Verified
    draft: DraftFindings | None
    no_draft: str  # why none was tried, unless a note says so

    def report(self, name: str, notes: list[str], machine: dict[str, Any], seed: int, seconds: float) -> Report:
        verified, sample, levers = self.verified, self.sample, self.levers()
        budget, min_speedup = self.search.budget, self.verifier.min_speedup
        notes = [*notes, *(self.draft.notes(min_speedup) if self.draft else [])]
        notes += self.task.findings(budget, verified.quality, len(sample.check)) if sample.own else []
        report = {
            "format_version": REPORT_VERSION,
            "model": name,
            "library": self.tier.original.library,
            "target": self.search.backend.target.name,
            "tier": self.tier.number,
            "tier_explanation": self.tier.explanation,
            "task": self.task.reported,
            "task_assumed": self.task.basis is None,
            "budget": asdict(budget),  # type: ignore[call-overload]
            "min_speedup": min_speedup,
            "budget_met": budget.holds(verified.quality) if sample.own and not min_speedup else None,
            "deciding": budget.deciding(verified.quality),
            "batch": self.search.batch,
            "speedup": levers[-1]["speedup"],
            "cost": self.cost(),
            "quality": self.quoted(verified.quality),
            "indicative": not sample.own or len(sample.check) < FEWEST_TO_CHECK,
            "chosen": self.plan(verified.trial.plan),
            "draft": self.draft and self.draft.figures(),
            "rare_classes": self.coverage.names(self.task.labels or ()),
            "steps_back": verified.steps_back,
            "recovery": None,  # programs written for earlier reports read it
            "notes": notes,
            "levers": levers,
            "unused_levers": [{"name": name, "why": why} for name, why in self.unused(notes).items()],
            "frontier": [self.trial(trial) for trial in self.search.frontier if np.isfinite(trial.spent)],
            "reducers": [self.trial(trial) for trial in self.search.reducers if np.isfinite(trial.spent)],
            "classes": self.classes(),
            "changed": [self.change(index) for index in self.changed()],
            "images": {
                "own": sample.own,
                "labelled": int((sample.check.labels != UNLABELLED).sum()),
                "label_source": sample.label_source,
                "search": sample.search.names,
                "training": sample.training.names if self.draft else [],
                "calibration": sample.calibration.names,
                "check": sample.check.names,
                "skipped": sample.skipped,
            },
            "machine": machine,
            "timing_rounds": verified.timings.rounds,
            "seed": seed,
            "seconds": round(seconds),
        }
        return {"verdict": verdict(report), **report}

    def quoted(self, quality: Quality) -> dict[str, Any]:
        """A drop on sample photos says little of the drop on the user's, so it is null."""
        hidden = [] if self.sample.own else [name for name in quality if name.endswith(("_drop", "flips"))]
        return _plain(quality) | dict.fromkeys(hidden)

    def cost(self) -> dict[str, Any]:
        verified, backend, batch = self.verified, self.search.backend, self.search.batch
        timings, plan, shipped = verified.timings, verified.trial.plan, [*verified.levers][-1]
        figures = {
            "milliseconds": timings.milliseconds(shipped),
            "slow_milliseconds": timings.milliseconds(SLOW_CASE if plan.draft else shipped),
        }
        if "int8" in verified.levers:
            figures["over_int8"] = timings.speedup(shipped, over="int8")
        memory = backend.memory_mb(verified.model, plan, verified.files, batch)
        rate = 1000 * batch / figures["milliseconds"].value
        sizes = {
            "images_per_second": rate,
            "file_mb": sum(map(len, verified.files.values())) / 1e6,
            "memory_mb": memory,
        }
        return {"over_int8": None} | _plain(figures) | sizes

    def classes(self) -> list[dict[str, Any]]:
        """Agreement on each class that the original names, the lowest first."""
        if (labels := self.task.classes) is None:
            return []
        before, after = self.verifier.original_outputs.argmax(-1), self.verified.outputs.argmax(-1)
        rows = [
            {
                "label": labels[index],
                "images": int((own := before == index).sum()),
                "same_answer": asdict(share_estimate(after[own] == index)),
                "drafted": float(self.verified.drafted[own].mean()),
            }
            for index in np.unique(before)
        ]
        return sorted(rows, key=lambda row: (row["same_answer"]["value"], -row["images"]))

    def pictures(self) -> Pictures:
        check = self.sample.check
        tokens = self.search.backend.token_pictures(self.verified.trial.plan, check[:TOKEN_PICTURES])
        easy, hard = (np.flatnonzero(self.verified.drafted == path)[:PATH_PICTURES] for path in (True, False))
        chosen = self.changed()[:CHANGED_PICTURES], easy, hard
        return Pictures(tokens, *([check.pictures[index] for index in indices] for indices in chosen))

    def levers(self) -> list[dict[str, Any]]:
        timings, rows, previous = self.verified.timings, [], ORIGINAL
        levers = self.verified.levers
        # The first lever changes only the runtime, so its plan is also the original's.
        for name, plan in ({ORIGINAL: levers[self.search.backend.name]} | levers).items():
            figures = {
                "milliseconds": timings.milliseconds(name),
                "gain": timings.speedup(name, over=previous),
                "speedup": timings.speedup(name, over=ORIGINAL),
            }
            rows.append({"name": name, "gmacs": self.plan(plan)["gmacs"]} | _plain(figures))
            previous = name
        return rows

    def unused(self, notes: list[str]) -> dict[str, str]:
        """The levers that the model did not get, each with the reason."""
        search, plan, reasons = self.search, self.verified.trial.plan, dict[str, str]()
        if plan.precision == "fp32":
            rounded, exact = search.rounded, search.frontier[0]
            if rounded is None:
                why = "The model has no layers that it would speed up."
            elif rounded.time > HARDLY_FASTER * exact.time:
                why = f"On this machine it took {rounded.time / exact.time:.0%} of float32's time."
            else:
                why = f"It spent {rounded.spent:.0%} of the budget, and a model without it was the best that passed."
            reasons[search.backend.low_precision] = why
        if not plan.reduction.schedule:
            reasons[TOKEN_REDUCTION] = (
                "The budget went to the draft." if plan.draft else "No cut that saved time stayed within the budget."
            )
        reasons |= search.backend.inapplicable()
        if not plan.draft:
            reasons[DRAFT.partition(",")[0]] = next(
                (note for note in notes if note.startswith("There is no draft")), self.no_draft
            )
        return reasons

    def plan(self, plan: Plan) -> dict[str, Any]:
        """With a draft, the operations are a mean over the check's images."""
        own = self.search.backend.described(plan)
        if plan.draft:
            own["gmacs"] = plan.draft.gmacs + (1 - float(self.verified.drafted.mean())) * own["gmacs"]
        return {"precision": plan.precision, **plan.reduction.model_dump(mode="json"), "weights": "original", **own}

    def trial(self, trial: Trial) -> dict[str, Any]:
        """Its speed-up is carried over from its time against the chosen model's."""
        count, chosen, search = len(trial.outputs), self.verified.trial, self.search
        return self.plan(trial.plan) | {
            "speedup": self.verified.speedup.value * chosen.time / trial.time,
            "budget_spent": trial.spent,
            "within_budget": search.within(trial),
            "chosen": trial.plan == chosen.plan.without_draft and count == len(search.images),
            "images": count,
            "quality": self.quoted(
                search.budget.quality(search.original[:count], trial.outputs, search.images.labels[:count])
            ),
        }

    def changed(self) -> list[int]:
        return self.search.budget.changed(self.verifier.original_outputs, self.verified.outputs)

    def change(self, index: int) -> dict[str, Any]:
        before, after = self.verifier.original_outputs[index], self.verified.outputs[index]
        classes, label = self.task.classes or (), self.sample.check.labels[index]
        known = {"label": None if label == UNLABELLED else classes[label]} if self.task.labels else {}
        return {"file": self.sample.check.names[index], **known, **self.task.change(before, after)}


def _plain(figures: Quality) -> dict[str, Any]:
    return {name: asdict(estimate) for name, estimate in figures.items()}
