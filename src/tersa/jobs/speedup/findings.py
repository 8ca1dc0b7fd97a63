"""Gathers what the job found into the report's figures and pictures."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tersa.certify.budget import Quality
from tersa.certify.evidence import Evidence
from tersa.certify.images import ImageSet
from tersa.certify.labels import labelled
from tersa.certify.profiles import baseline
from tersa.certify.sample import Sample
from tersa.certify.sequence import Outcome, Tested
from tersa.certify.shortfall import shortfall
from tersa.certify.splits import Splits
from tersa.jobs.speedup.backends.base import RESOLUTION, TOKEN_REDUCTION, Plan
from tersa.jobs.speedup.candidates import Candidate
from tersa.jobs.speedup.decoding import REDUCED_DECODING
from tersa.jobs.speedup.finish import ORIGINAL, SHIPPED, Finished, mean_time
from tersa.jobs.speedup.preparation import Prepared
from tersa.jobs.speedup.search.scorer import FASTER, Found, Scorer, Trial
from tersa.jobs.speedup.tiers import Tier
from tersa.measure.intervals import share_estimate
from tersa.report.frame import Report
from tersa.report.speedup import Pictures
from tersa.tasks.base import InferenceTask

TOKEN_PICTURES, PATH_PICTURES = 4, 8


@dataclass(frozen=True)
class Findings:
    tier: Tier
    task: InferenceTask
    sample: Sample
    prepared: Prepared
    splits: Splits
    evidence: Evidence
    scorer: Scorer
    found: Found
    outcome: Outcome[Candidate]
    finished: Finished
    min_speedup: float | None

    @property
    def drafted(self) -> np.ndarray:
        """Whether a draft answered each calibration image."""
        return self.finished.tested.route < len(self.finished.design.drafts)

    @property
    def parts(self) -> dict[str, ImageSet]:
        """The images, as the report calls them."""
        return {"search": self.splits.held_back, "training": self.splits.training, "calibration": self.evidence.images}

    def figures(self, notes: list[str], no_draft: str, review_file: str) -> Report:
        """All that names no image."""
        finished, images, budget = self.finished, self.evidence.images, self.scorer.budget
        own, certificate = self.splits.calibration.own, self.certificate()
        quality = self.evidence.quality(finished.outputs) | self.task.noise_floor(images, self.prepared.reference)
        return {
            "library": self.tier.original.library,
            "target": self.scorer.backend.target.name,
            "tier": self.tier.number,
            "tier_explanation": self.tier.explanation,
            "task": self.task.reported,
            "task_assumed": self.task.basis is None,
            "budget": asdict(budget),  # type: ignore[call-overload]
            "min_speedup": self.min_speedup,
            "budget_met": finished.tested.holds if own and not self.min_speedup else None,
            "certificate": certificate,
            "review": self.review(review_file),
            "reduced_decoding": finished.model.preprocess.reduced_decoding,
            "batch": self.scorer.batch,
            "speedup": asdict(finished.speedup),
            "cost": self.cost(),
            "quality": self.quoted(quality),
            "indicative": not own or len(images) < 100,
            "chosen": None if finished.design.alone else self.plan(finished.design.plan),
            "stages": self.stages,
            "draft": self.draft(),
            "rare_classes": self.evidence.coverage.lacking_names if own else [],
            "notes": notes + (self.task.findings(budget, quality, images.original) if own else []),
            "levers": self.levers(),
            "unused_levers": [{"name": name, "why": why} for name, why in self.unused(no_draft).items()],
            "candidates": [self.candidate(one) for one in self.outcome.tested if own and one.certificate.finite],
            "frontier": [self.trial(trial) for trial in self.found.trials if math.isfinite(trial.spent)],
            "reducers": [self.trial(trial) for trial in self.found.reducers if math.isfinite(trial.spent)],
            "classes": self.classes(),
            "class_ious": self.task.class_rows(images.original, finished.outputs),
            "images": {
                "own": own,
                "labelled": int(labelled(images.labels).sum()),
                "counts": {name: len(part) for name, part in self.parts.items()},
            },
            "baseline": baseline(images, self.task) if own else None,
            "kept": self.scorer.work.kept,
            "timing_rounds": finished.timings.rounds,
        }

    def with_names(self, report: Report, label_source: str) -> Report:
        sample, names = self.sample, {name: part.names.tolist() for name, part in self.parts.items()}
        return report | {
            "notes": sample.notes + report["notes"],
            "changed": self.evidence.changes(self.finished.outputs, self.finished.tested.changed),
            "images": report["images"] | names | {"skipped": sample.skipped, "label_source": label_source},
        }

    def certificate(self) -> dict[str, Any]:
        """Sample photos bound nothing. They can still show that an export is exact."""
        tested, calibration = self.finished.tested, self.splits.calibration
        found = self.evidence.described(tested.certificate, tested.changed)
        if not calibration.own:
            blank = {"bound": None, "mean": None}
            found |= blank | {"conditions": [one | blank for one in found["conditions"]]}
            found |= {"evidence": "none", "images": 0, "independent_images": 0, "changed": None}
        found |= {"exact": tested.exact, "mild": tested.candidate.mild, "more_images": None, "wider": None}
        if self.min_speedup:
            return {"verdict": None} | found
        if calibration.own and tested.certificate.certified:
            return {"verdict": "certified"} | found
        found |= shortfall(tested.certificate, calibration)
        return {"verdict": "exact" if tested.exact else "undecided"} | found

    def review(self, file: str) -> dict[str, Any] | None:
        if not self.outcome.review:
            return None
        return {
            "images": len(self.outcome.review),
            "speedup": self.estimated(mean_time(self.outcome.beyond[-1])),
            "file": file,
        }

    def estimated(self, time: float) -> float:
        """A speed-up over the original, carried over from a time against the shipped model's."""
        return self.finished.speedup.value * mean_time(self.finished.tested) / time

    def quoted(self, quality: Quality) -> dict[str, Any]:
        """A drop on sample photos says little of the drop on the user's, so it is null."""
        drops = [name for name in quality if name.endswith(("_drop", "flips", "_iou"))]
        return _plain(quality) | dict.fromkeys([] if self.splits.calibration.own else drops)

    def cost(self) -> dict[str, Any]:
        finished, batch = self.finished, self.scorer.batch
        timings, mean = finished.timings, finished.timings.milliseconds(SHIPPED)
        paths = [timings.milliseconds(name) for name in timings.seconds if name.isdecimal()]
        figures = {"milliseconds": mean, "slow_milliseconds": max([mean, *paths], key=lambda one: one.value)}
        if "int8" in finished.levers:
            figures["over_int8"] = timings.speedup(SHIPPED, over="int8")
        sizes = {
            "images_per_second": 1000 * batch / mean.value,
            "file_mb": sum(map(len, finished.files.values())) / 1e6,
            "memory_mb": self.scorer.backend.memory_mb(finished.model, finished.design.plan, finished.files, batch),
        }
        return {"over_int8": None} | _plain(figures) | sizes

    @cached_property
    def stages(self) -> list[dict[str, Any]]:
        """Each one's time is that of an image which it answers, the stages before it included."""
        tested, timings, rows = self.finished.tested, self.finished.timings, []
        for number, stage in enumerate(tested.candidate.stages):
            answered, timed = tested.route == number, str(number) if self.finished.design.cascade else SHIPPED
            rows.append(
                {
                    "description": stage.description,
                    "draft": not isinstance(stage.model, Plan),
                    "threshold": (*tested.candidate.thresholds, None)[number],
                    "share": asdict(share_estimate(answered)),
                    "milliseconds": asdict(timings.milliseconds(timed)) if answered.any() else None,
                    "gmacs": self.plan(stage.model)["gmacs"] if isinstance(stage.model, Plan) else stage.facts["gmacs"],
                }
            )
        return rows

    def draft(self) -> dict[str, Any] | None:
        """The first draft. The share is that of all of them."""
        if not self.finished.design.drafts:
            return None
        candidate = self.finished.tested.candidate
        images = self.evidence.images.decoded(candidate.reduced_decoding)
        return candidate.stages[0].facts | {
            "description": candidate.stages[0].description,
            "threshold": (*candidate.thresholds, None)[0],
            "share": asdict(share_estimate(self.drafted)),
            "guarded": float(np.isinf(candidate.stages[0].margins(images)).mean()),
        }

    def levers(self) -> list[dict[str, Any]]:
        finished, timings = self.finished, self.finished.timings
        # The first lever changes only the runtime, so its plan is also the original's.
        plans = {ORIGINAL: finished.levers[self.scorer.backend.name]} | finished.levers
        gmacs = {name: self.plan(plan)["gmacs"] for name, plan in plans.items()}
        if finished.design.cascade or finished.design.alone:
            gmacs[SHIPPED] = float(np.cumsum([row["gmacs"] for row in self.stages])[finished.tested.route].mean())
        cascade = f"{'Draft' if finished.design.drafts else 'Close calls in fp32'}, mean over images"
        cascade = "The draft alone" if finished.design.alone else cascade
        return [
            {
                "name": cascade if name == SHIPPED else name,
                "gmacs": gmacs[name],
                "milliseconds": asdict(timings.milliseconds(name)),
                "gain": asdict(timings.speedup(name, over=previous)),
                "speedup": asdict(timings.speedup(name, over=ORIGINAL)),
            }
            for previous, name in zip([ORIGINAL, *gmacs], gmacs, strict=False)
        ]

    def unused(self, no_draft: str) -> dict[str, str]:
        """The levers that the model did not get, each with the reason."""
        design, backend, rounded = self.finished.design, self.scorer.backend, self.found.rounded
        if design.alone:
            return {}
        needless = "No faster model with it was certified."
        if self.min_speedup:
            needless = "A model without it was fast enough."
        reasons = dict[str, str]()
        if self.prepared.hopeless:
            untried = dict.fromkeys(
                [backend.low_precision, TOKEN_REDUCTION, "Draft"], "These images cannot certify it."
            )
            return untried | ({"Draft": no_draft} if no_draft else {}) | backend.inapplicable()
        if design.plan.precision == "fp32":
            reasons[backend.low_precision] = needless if rounded else "The model has no layers that it would speed up."
            if rounded and (share := rounded.time / self.found.trials[0].time) > FASTER:
                reasons[backend.low_precision] = f"On this machine it took {share:.0%} of float32's time."
        if not design.plan.reduction.schedule:
            reasons[TOKEN_REDUCTION] = needless
        if self.task.resizes and not design.plan.size:
            tried = any(trial.plan.size for trial in self.found.trials)
            reasons[RESOLUTION] = needless if tried else "The model takes no smaller picture."
        if not design.drafts:
            reasons["Draft"] = no_draft or needless
        if self.evidence.images.reducible.any() and not design.reduced_decoding:
            reasons[REDUCED_DECODING] = "It is used only where it is certified."
        return reasons | backend.inapplicable()

    def classes(self) -> list[dict[str, Any]]:
        """Agreement on each class that the original names, the lowest first."""
        if (labels := self.task.classes) is None:
            return []
        before, after = self.evidence.images.original.argmax(-1), self.finished.outputs.argmax(-1)
        rows = [
            {
                "label": labels[index],
                "images": int((own := before == index).sum()),
                "same_answer": asdict(share_estimate(after[own] == index)),
                "drafted": float(self.drafted[own].mean()),
            }
            for index in np.unique(before)
        ]
        return sorted(rows, key=lambda row: (row["same_answer"]["value"], -row["images"]))

    def pictures(self) -> Pictures:
        images = self.evidence.images
        tokens = self.scorer.backend.token_pictures(self.finished.design.plan, images[:TOKEN_PICTURES])
        easy, hard = (images[self.drafted == path][:PATH_PICTURES].pictures for path in (True, False))
        changed = self.evidence.changed_pictures(self.finished.outputs, self.finished.tested.changed)
        return Pictures(tokens, changed, easy, hard)

    def plan(self, plan: Plan) -> dict[str, Any]:
        own = {"precision": plan.precision, "size": plan.size and list(plan.size)}
        return own | plan.reduction.model_dump(mode="json") | self.scorer.backend.described(plan)

    def candidate(self, tested: Tested[Candidate]) -> dict[str, Any]:
        shipped = self.finished.tested
        leading = shipped.certificate.conditions.index(shipped.certificate.tightest)
        condition = tested.certificate.conditions[leading].described()
        return {
            "stages": [stage.description for stage in tested.candidate.stages],
            "speedup": self.estimated(mean_time(tested)),
            "reduced_decoding": tested.candidate.reduced_decoding,
            "bound": condition["bound"],
            "mean": condition["mean"],
            "changed": len(tested.changed),
            "certified": any(tested is one for one in self.outcome.passed),
            "chosen": tested.candidate is shipped.candidate,
        }

    def trial(self, trial: Trial) -> dict[str, Any]:
        images = self.splits.held_back[: len(trial.outputs)]
        unlabelled = self.task.unlabelled(len(images))
        return self.plan(trial.plan) | {
            "speedup": self.estimated(trial.time),
            "budget_spent": trial.spent,
            "chosen": trial.plan == self.finished.design.plan and len(images) == len(self.splits.held_back),
            "images": len(images),
            "quality": self.quoted(self.scorer.budget.quality(images.original, trial.outputs, unlabelled)),
        }


def _plain(figures: Quality) -> dict[str, Any]:
    return {name: asdict(estimate) for name, estimate in figures.items()}
