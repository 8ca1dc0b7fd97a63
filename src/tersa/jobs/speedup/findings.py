"""Gathers what the job found into the report's figures and pictures."""

import math
import time
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tersa.certify.budget import Quality, labelled
from tersa.certify.evidence import Evidence
from tersa.certify.images import ImageSet
from tersa.certify.profiles import baseline
from tersa.certify.sequence import Outcome, Tested
from tersa.certify.shortfall import shortfall
from tersa.jobs.speedup.candidates import Candidate, Stage
from tersa.jobs.speedup.finish import ORIGINAL, SHIPPED, Finished, mean_time
from tersa.jobs.speedup.preparation import Job, machine_of
from tersa.jobs.speedup.shipping import memory_mb
from tersa.measure.intervals import share_estimate
from tersa.models.spec import Reduction
from tersa.models.vit import ViT
from tersa.report.frame import Report
from tersa.report.pictures import token_pictures
from tersa.report.speedup import Pictures
from tersa.report.verdict import SPEEDUP_REPORT_VERSION
from tersa.search.plan import Lever, Plan, lever_in
from tersa.search.scorer import FASTER, Found, Trial
from tersa.targets.design import Design
from tersa.tasks.base import InferenceTask

TOKEN_PICTURES, PATH_PICTURES = 4, 8
NAMED_LAYERS = 6


@dataclass(frozen=True)
class Findings:
    job: Job
    evidence: Evidence
    drafts: list[Stage]
    found: Found
    outcome: Outcome[Candidate]
    finished: Finished
    choices: list[dict[str, Any]]
    outline: dict[str, Any]

    @property
    def task(self) -> InferenceTask:
        return self.job.subject.task

    @property
    def design(self) -> Design:
        return self.finished.built.design

    @property
    def shipped(self) -> Candidate:
        return self.finished.tested.candidate

    @property
    def drafted(self) -> np.ndarray:
        """Whether a draft answered each calibration image."""
        return self.finished.tested.route < len(self.design.drafts)

    @property
    def parts(self) -> dict[str, ImageSet]:
        """The images, as the report calls them."""
        return {
            "search": self.job.splits.held_back,
            "training": self.job.splits.training,
            "calibration": self.evidence.images,
        }

    def figures(self, review_file: str) -> Report:
        """All that names no image."""
        finished, images, budget = self.finished, self.evidence.images, self.job.scorer.budget
        own, certificate = self.job.splits.calibration.own, self.certificate()
        quality = self.evidence.quality(finished.outputs) | self.task.noise_floor(images, self.job.reference)
        request, subject = self.job.request, self.job.subject
        leading = finished.tested.certificate.conditions[finished.leading]
        return {
            "format_version": SPEEDUP_REPORT_VERSION,
            "model": subject.kind.name,
            "machine": machine_of(request),
            "seed": request.seed,
            "seconds": round(time.monotonic() - request.started),
            "near_copies": request.near_copies,
            "resized": list(subject.task.spec.preprocess.crop) if subject.kind.given.input_size else None,
            "library": subject.original.library,
            "target": request.target.name,
            "tier": subject.tier,
            "tier_explanation": subject.explanation,
            "task": self.task.reported,
            "task_assumed": self.task.basis is None,
            "budget": asdict(budget),  # type: ignore[call-overload]
            "min_speedup": request.min_speedup,
            "budget_met": finished.tested.holds if own and not request.min_speedup else None,
            "certificate": certificate,
            "review": self.review(review_file),
            "plan": self.outline,
            "choices": {"figure": leading.figure, "rows": self.choices} if self.choices else None,
            "with_labels": self.with_labels(),
            "masks": {name: getattr(request.label_options, name) for name in ("ignore", "reduce_labels")},
            "reduced_decoding": self.design.spec.preprocess.reduced_decoding,
            "device_decoding": self.design.spec.preprocess.device_decoding,
            "timed_against": self.job.scorer.baseline[0],
            "batch": self.job.scorer.batch,
            "speedup": asdict(finished.speedup),
            "cost": self.cost(),
            "quality": self.quoted(quality),
            "indicative": not own or len(images) < 100,
            "chosen": None if self.shipped.plan is None else self.plan(self.shipped.plan),
            "stages": self.stages,
            "draft": self.draft(),
            "rare_classes": self.evidence.coverage.lacking_names if own else [],
            "float_layers": self.float_layers,
            "notes": self.notes() + (self.task.findings(budget, quality, images.original) if own else []),
            "levers": self.levers(),
            "unused_levers": [{"name": name, "why": why} for name, why in self.unused().items()],
            "candidates": [self.candidate(one) for one in self.outcome.tested if own and one.certificate.finite],
            "frontier": [self.trial(trial) for trial in self.found.trials if math.isfinite(trial.spent)],
            "reducers": [self.trial(trial) for trial in self.found.reducers if math.isfinite(trial.spent)],
            "classes": self.classes(),
            "class_ious": [],
            self.task.class_table: self.task.class_rows(images.original, finished.outputs, images.labels),
            "images": {
                "own": own,
                "labelled": int(labelled(images.labels).sum()),
                "counts": {name: len(part) for name, part in self.parts.items()},
            },
            "baseline": baseline(images, self.task) if own else None,
            "kept": self.job.scorer.work.kept,
            "timing_rounds": finished.timings.rounds,
        }

    @cached_property
    def float_layers(self) -> list[str]:
        return [name for lever in self.shipped.plan or () for name in lever.float_layers(self.job.scorer.builder)]

    def notes(self) -> list[str]:
        if not (names := self.float_layers):
            return self.job.notes
        more = f", and {len(names) - NAMED_LAYERS} more in report.json" * (len(names) > NAMED_LAYERS)
        return [*self.job.notes, f"These layers are left out of int8: {', '.join(names[:NAMED_LAYERS])}{more}."]

    def with_names(self, report: Report, label_source: str) -> Report:
        sample, names = self.job.sample, {name: part.names.tolist() for name, part in self.parts.items()}
        return report | {
            "choices": report["choices"] and report["choices"] | {"rows": list(map(self.with_command, self.choices))},
            "notes": sample.notes + report["notes"],
            "changed": self.evidence.changes(self.finished.outputs, self.finished.tested.changed),
            "images": report["images"] | names | {"skipped": sample.skipped, "label_source": label_source},
        }

    def with_command(self, choice: dict[str, Any]) -> dict[str, Any]:
        changes = {"resume": True, "force": False, "progress": True} | (choice["options"] or {})
        return choice | {"command": self.job.request.call.repeated(**changes) if choice["options"] else None}

    def certificate(self) -> dict[str, Any]:
        """Sample photos bound nothing. They can still show that an export is exact."""
        tested, calibration = self.finished.tested, self.job.splits.calibration
        found = self.evidence.described(tested.certificate, tested.changed)
        if not calibration.own:
            blank = {"bound": None, "mean": None}
            found |= blank | {"conditions": [one | blank for one in found["conditions"]]}
            found |= {"evidence": "none", "images": 0, "independent_images": 0, "changed": None}
        found |= {"exact": tested.exact, "mild": tested.candidate.mild, "more_images": None, "wider": None}
        found["disagreement"] = self.evidence.disagreement(self.finished.outputs)
        if self.job.request.min_speedup:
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
            "speedup": self.finished.estimated(mean_time(self.outcome.beyond[-1])),
            "file": file,
        }

    def with_labels(self) -> dict[str, Any] | None:
        """What true masks or values could give, if a draft was not certified for want of them."""
        forecast = self.job.scope.forecast(self.job.scorer)
        ships = self.design.drafts and self.finished.tested.holds
        if self.task.decides or not self.drafts or ships or forecast.labelled or self.job.request.min_speedup:
            return None
        outlook = forecast.with_labels(self.drafts, self.found)
        speedup = self.finished.estimated(outlook.pop("time"))
        return outlook | {"speedup": speedup}

    def quoted(self, quality: Quality) -> dict[str, Any]:
        """A drop on sample photos says little of the drop on the user's, so it is null."""
        drops = [name for name in quality if name.endswith(("_drop", "flips", "_iou", "_boxes"))]
        return _plain(quality) | dict.fromkeys([] if self.job.splits.calibration.own else drops)

    def cost(self) -> dict[str, Any]:
        finished, batch = self.finished, self.job.scorer.batch
        timings, mean = finished.timings, finished.timings.milliseconds(SHIPPED)
        paths = [timings.milliseconds(name) for name in timings.seconds if name.isdecimal()]
        figures = {"milliseconds": mean, "slow_milliseconds": max([mean, *paths], key=lambda one: one.value)}
        if "int8" in finished.levers:
            figures["over_int8"] = timings.speedup(SHIPPED, over="int8")
        sizes = {
            "images_per_second": 1000 * batch / mean.value,
            "file_mb": sum(map(len, finished.built.files.values())) / 1e6,
            "memory_mb": memory_mb(finished.built, batch),
        }
        return {"over_int8": None} | _plain(figures) | sizes

    @cached_property
    def stages(self) -> list[dict[str, Any]]:
        """Each one's time is that of an image which it answers, the stages before it included."""
        tested, timings, rows = self.finished.tested, self.finished.timings, []
        for number, stage in enumerate(tested.candidate.stages):
            answered, timed = tested.route == number, str(number) if self.design.cascade else SHIPPED
            rows.append(
                {
                    "description": stage.description,
                    "draft": stage.is_draft,
                    "threshold": (*tested.candidate.thresholds, None)[number],
                    "share": asdict(share_estimate(answered)),
                    "milliseconds": asdict(timings.milliseconds(timed)) if answered.any() else None,
                    "gmacs": self.design.stages[number].gmacs,
                }
            )
        return rows

    def draft(self) -> dict[str, Any] | None:
        """The first draft. The share is that of all of them."""
        if not self.design.drafts:
            return None
        candidate = self.finished.tested.candidate
        images = self.evidence.images.decoded(candidate.fast_decoding)
        return candidate.stages[0].facts | {
            "description": candidate.stages[0].description,
            "threshold": (*candidate.thresholds, None)[0],
            "share": asdict(share_estimate(self.drafted)),
            "guarded": float(np.isinf(candidate.stages[0].margins(images)).mean()),
        }

    def levers(self) -> list[dict[str, Any]]:
        finished, timings = self.finished, self.finished.timings
        gmacs = {name: self.plan(plan)["gmacs"] for name, plan in ({ORIGINAL: ()} | finished.levers).items()}
        if self.design.cascade or self.design.alone:
            gmacs[SHIPPED] = float(np.cumsum([row["gmacs"] for row in self.stages])[finished.tested.route].mean())
        cascade = "Draft" if self.design.drafts else f"Close calls in {self.design.stages[-1].precision}"
        cascade = "The draft alone" if self.design.alone else f"{cascade}, mean over images"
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

    def unused(self) -> dict[str, str]:
        """The levers that the model did not get, each with the reason."""
        if (plan := self.shipped.plan) is None:
            return {}
        job, reasons = self.job, dict[str, str]()
        needless = "No faster model with it was certified."
        if job.request.min_speedup:
            needless = "A model without it was fast enough."
        if job.scope.hopeless:
            needless = "These images cannot certify it."
        if job.request.plain_int8:
            needless = "Only plain int8 was asked for."
        roundings = [lever for lever in job.scorer.builder.obstacles if lever.precision]
        for lever, obstacle in job.scorer.builder.obstacles.items():
            lower = roundings[roundings.index(lever) :] if lever in roundings else [lever]  # which take its place
            if not any(lever_in(plan, one) for one in lower):
                reasons[lever.title] = obstacle or self.why_not(lever) or needless
        if not self.design.drafts:
            reasons["Draft"] = job.no_draft or needless
        if self.evidence.images.has_fast.any() and not self.shipped.fast_decoding:
            reasons[job.request.target.decoding().title] = "It is used only where it is certified."
        return reasons

    def why_not(self, lever: type[Lever]) -> str | None:
        """Why the search gave no candidate with it, if it gave none."""
        if not (tried := [trial for trial in self.found.trials if lever_in(trial.plan, lever)]):
            return None if self.job.scope.hopeless or self.job.scope.only_rounds else "The search found no use for it."
        if lever.precision and tried[0].time > FASTER:
            return f"On this machine it took {tried[0].time:.0%} of float32's time."
        return None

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
        vits = [stage.module for stage in self.design.stages if isinstance(stage.module, ViT)]
        shown = images[:TOKEN_PICTURES]
        tokens = token_pictures(vits[0], shown.pictures, shown.pixels()) if vits else []
        easy, hard = (images[self.drafted == path][:PATH_PICTURES].pictures for path in (True, False))
        changed = self.evidence.changed_pictures(self.finished.outputs, self.finished.tested.changed)
        return Pictures(tokens, changed, easy, hard)

    def plan(self, plan: Plan) -> dict[str, Any]:
        builder = self.job.scorer.builder
        variant = builder.variant(plan)
        spec = variant.module.spec if isinstance(variant.module, ViT) else None
        row: dict[str, Any] = {"precision": variant.precision, "size": None, "gmacs": variant.gmacs}
        row |= (spec.reduction if spec else Reduction(shortcut=False)).model_dump(mode="json")
        row["patches"] = spec and spec.architecture.patches
        for kind in builder.obstacles:
            row |= kind.facts_without(builder)
        for lever in plan:
            row |= lever.facts(builder)
        return row | {"description": builder.in_words(plan)}

    def candidate(self, tested: Tested[Candidate]) -> dict[str, Any]:
        shipped = self.finished.tested
        leading = shipped.certificate.conditions.index(shipped.certificate.tightest)
        condition = tested.certificate.conditions[leading].described()
        return {
            "stages": [stage.description for stage in tested.candidate.stages],
            "speedup": self.finished.estimated(mean_time(tested)),
            self.job.request.target.decoding().field: tested.candidate.fast_decoding,
            "bound": condition["bound"],
            "mean": condition["mean"],
            "changed": len(tested.changed),
            "certified": any(tested is one for one in self.outcome.passed),
            "chosen": tested.candidate is shipped.candidate,
        }

    def trial(self, trial: Trial) -> dict[str, Any]:
        images = self.job.splits.held_back[: len(trial.outputs)]
        unlabelled = self.task.unlabelled(len(images))
        return self.plan(trial.plan) | {
            "speedup": self.finished.estimated(trial.time),
            "budget_spent": trial.spent,
            "chosen": trial.plan == self.shipped.plan and len(images) == len(self.job.splits.held_back),
            "images": len(images),
            "quality": self.quoted(self.job.scorer.budget.quality(images.original, trial.outputs, unlabelled)),
        }


def _plain(figures: Quality) -> dict[str, Any]:
    return {name: asdict(estimate) for name, estimate in figures.items()}
