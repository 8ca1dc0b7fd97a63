"""What `speedup` saves: the folder to deploy, which neither shows nor names an image, and the private one beside it."""

import json
from pathlib import Path
from typing import Any

from tersa.data.dataset import Dataset
from tersa.deploy.atomic import write_file
from tersa.jobs.result import Result, Saved
from tersa.jobs.speedup.findings import Findings
from tersa.jobs.speedup.review import REVIEW, review_path, review_table, write_review
from tersa.jobs.speedup.tiers import Tier
from tersa.jobs.speedup.work import work_folder
from tersa.jobs.tasks.base import InferenceTask
from tersa.report.card import model_card
from tersa.report.speedup import render
from tersa.report.verdict import SPEEDUP_REPORT_VERSION, verdict


def finished_result(
    findings: Findings,
    facts: dict[str, Any],
    notes: list[str],
    no_draft: str,
    labels: Dataset | None,
    folder: Path | None,
    inputs: tuple[Path, ...],
) -> Result:
    def write_private(output: Path, force: bool) -> None:
        place = work.copy_to(output, force)
        write_review(place, review)
        write_file(place / "report.json", json.dumps(private, indent=1).encode())
        write_file(place / "report.html", page.encode(errors="replace"))

    finished, backend, work = findings.finished, findings.scorer.backend, findings.scorer.work
    review = review_table(findings.review_names(), labels, findings.task.classes or ())
    file = review_path(work_folder(folder), review).name if folder else REVIEW
    public = {"format_version": SPEEDUP_REPORT_VERSION} | facts | findings.figures(notes, no_draft, file)
    public = {"verdict": verdict(public)} | public
    private = findings.with_names(public, (labels or findings.sample.listed).source)

    name, cascade = folder.name if folder else "FOLDER", finished.design.cascade
    page = render(private, findings.pictures(), name, backend.target.recipe(name, cascade))
    texts = {
        "report.json": json.dumps(public, indent=1),
        "report.html": render(public, None, name, backend.target.recipe(name, cascade)),
    }
    saved = Saved(
        backend.to_save(finished.design, finished.model),
        finished.files,
        finished.design.plan.precision,
        findings.scorer.batch,
        texts,
        backend.target.name,
        model_card(public, backend.target.recipe(".", cascade)),
    )
    return Result(finished.model, private, saved, inputs, write_private)


def checked_result(name: str, tier: Tier, task: InferenceTask) -> Result:
    spec = tier.original.spec
    report = {
        "format_version": SPEEDUP_REPORT_VERSION,
        "verdict": f"{name} gets tier {tier.number}, and the task {task.name}{' is assumed' * (task.basis is None)}.",
        "model": name,
        "tier": tier.number,
        "tier_explanation": tier.explanation,
        "task": task.reported,
        "task_assumed": task.basis is None,
        "input_shape": list(spec.preprocess.shape),
        "output_shape": list(spec.output_shape),
        "notes": list(tier.original.notes),
    }
    return Result(tier.original.module, report, None)
