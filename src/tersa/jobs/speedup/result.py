"""What `speedup` saves: the folder to deploy, which neither shows nor names an image, and the private one beside it."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from tersa.certify.review import PAGE, REVIEW, Review
from tersa.deploy.atomic import write_file
from tersa.deploy.folder import INPUT, Origin
from tersa.deploy.result import Result, Saved
from tersa.deploy.resume import work_folder
from tersa.errors import TersaError
from tersa.jobs.speedup.findings import Findings
from tersa.jobs.speedup.finish import Finished
from tersa.jobs.speedup.tiers import Tier
from tersa.report.calls import Call
from tersa.report.card import model_card
from tersa.report.review import SAVED_AS
from tersa.report.speedup import render
from tersa.report.verdict import SPEEDUP_REPORT_VERSION, verdict
from tersa.tasks.base import InferenceTask


def finished_result(
    findings: Findings,
    facts: dict[str, Any],
    notes: list[str],
    no_draft: str,
    review: Review,
    origin: Origin,
    call: Call,
    inputs: tuple[Path, ...],
) -> Result:
    """Gathers the model, its reports and its private files, ready to be saved."""

    def write_private(output: Path, force: bool) -> None:
        place = work.copy_to(output, force)
        review.write(place, after_review(call, output))
        write_file(place / "report.json", json.dumps(private, indent=1).encode())
        write_file(place / "report.html", page.encode(errors="replace"))

    finished, backend, work = findings.finished, findings.scorer.backend, findings.scorer.work
    folder = None if call.arguments["output"] is None else Path(call.arguments["output"])
    file = review.file(work_folder(folder)).name if folder else REVIEW
    public = {"format_version": SPEEDUP_REPORT_VERSION} | facts | findings.figures(notes, no_draft, file)
    public = {"verdict": verdict(public)} | public
    private = findings.with_names(public, (review.given.table if review.given else findings.sample.listed).source)
    private["original_folder"] = str(inputs[0]) if origin.place in ("folder", "file") else None

    name, signature = folder.name if folder else "FOLDER", finished.design.signature
    recipe = partial(
        backend.target.recipe, cascade=finished.design.cascade, input_name=signature.input if signature else INPUT
    )
    page = render(private, findings.pictures(), name, recipe(name))
    texts = {
        "report.json": json.dumps(public, indent=1),
        "report.html": render(public, None, name, recipe(name)),
    }
    saved = Saved(
        backend.to_save(finished.design, finished.model),
        finished.files,
        finished.design.plan.precision,
        findings.scorer.batch,
        texts,
        backend.target.name,
        model_card(public, recipe(".")),
        origin,
    )
    return Result(finished.model, private, saved, inputs, write_private)


def after_review(call: Call, output: Path) -> str:
    """Returns the command that goes on from this run with a review's labels."""
    return call.repeated(output=output, resume=True, labels=SAVED_AS, force=False, progress=True)


def not_alone(failed: Finished, review: Review, call: Call) -> TersaError:
    """Makes the error for --no-fallback where no draft is certified, and writes the review that could change that."""
    tightest, changed, images = failed.tested.certificate.tightest, len(failed.tested.changed), len(review.images)
    cure = "Give more images, widen --max-drop, or leave out --no-fallback."
    if review.disputes and call.arguments["output"] is not None:
        output = Path(call.arguments["output"])
        place = work_folder(output)
        review.write(place, after_review(call, output))
        cure = f"Label {len(review.disputes):,} images in {place / PAGE}, and repeat with --resume --labels FILE."
    elif review.disputes:
        cure = "With an `output`, Tersa lists the images whose labels could certify it."
    about = f" on the recall of {tightest.subject!r}," if tightest.subject else ""
    return TersaError(
        f"The draft alone is not certified, so no model was saved. It changes {changed:,} of {images:,} answers, "
        f"which gives a bound of {tightest.bound:.2f}{about} against a budget of {tightest.limit:g}. {cure}"
    )


def checked_result(name: str, tier: Tier, task: InferenceTask) -> Result:
    """Makes the result of --check, which has no model to save."""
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
