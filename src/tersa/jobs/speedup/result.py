"""What `speedup` saves: the folder to deploy, which neither shows nor names an image, and the private one beside it."""

import json
from functools import partial
from pathlib import Path

from tersa.certify.review import PAGE, REVIEW, Review
from tersa.deploy.atomic import keeping_work, write_file
from tersa.deploy.modules import RuntimeModule
from tersa.deploy.result import Result, Saved, write_result
from tersa.deploy.resume import work_folder
from tersa.errors import TersaError
from tersa.graph.files import INPUT
from tersa.jobs.speedup.findings import Findings
from tersa.jobs.speedup.finish import Finished
from tersa.jobs.speedup.shipping import to_save
from tersa.jobs.speedup.subject import Subject
from tersa.models.any_spec import signature_of
from tersa.report.calls import Call
from tersa.report.card import model_card
from tersa.report.review import SAVED_AS
from tersa.report.speedup import render
from tersa.report.verdict import SPEEDUP_REPORT_VERSION, Report, labels_advice, verdict


def saved_result(findings: Findings) -> Result:
    """Gathers the model, its reports and its private files, and saves them if the user named a folder."""
    job, finished, request = findings.job, findings.finished, findings.job.request
    review = Review(job.subject.task, job.sample.listed, findings.evidence.images, findings.outcome.review, job.table)
    if not (request.fallback or request.min_speedup or (findings.outcome.passed and finished.tested.holds)):
        raise not_alone(finished, review, request.call, findings.with_labels())
    with keeping_work(job.scorer.work.folder if request.folder else None):
        result = _result(findings, review)
        if request.folder:
            write_result(result, request.folder, request.replaces)
    return result


def _result(findings: Findings, review: Review) -> Result:
    def write_private(output: Path, force: bool) -> None:
        place = job.scorer.work.copy_to(output, force)
        review.write(place, after_review(job.request.call, output))
        write_file(place / "report.json", json.dumps(private, indent=1).encode())
        write_file(place / "report.html", page.encode(errors="replace"))

    job, built, folder = findings.job, findings.finished.built, findings.job.request.folder
    design, inputs = built.design, job.subject.inputs
    public = findings.figures(review.file(work_folder(folder)).name if folder else REVIEW)
    public = {"verdict": verdict(public)} | public
    private = findings.with_names(public, (job.table.table if job.table else job.sample.listed).source)
    private["original_folder"] = str(inputs[0]) if job.origin.place in ("folder", "file") else None

    name, signature = folder.name if folder else "FOLDER", signature_of(design.spec)
    recipe = partial(built.target.recipe, cascade=design.cascade, input_name=signature.input if signature else INPUT)
    page = render(private, findings.pictures(), name, recipe(name))
    texts = {"report.json": json.dumps(public, indent=1), "report.html": render(public, None, name, recipe(name))}
    card, batch = model_card(public, recipe(".")), job.scorer.batch
    saved = Saved(to_save(built), built.files, design.precision, batch, texts, built.target.name, card, job.origin)
    return Result(RuntimeModule(design.spec, built.runtime), private, saved, inputs, write_private)


def after_review(call: Call, output: Path) -> str:
    """Returns the command that goes on from this run with a review's labels."""
    return call.repeated(output=output, resume=True, labels=SAVED_AS, force=False, progress=True)


def not_alone(failed: Finished, review: Review, call: Call, outlook: Report | None) -> TersaError:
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
    elif outlook:
        cure = labels_advice(outlook, review.task.reported)
    about = f" on the class {tightest.subject!r}," if tightest.subject else ""
    return TersaError(
        f"The draft alone is not certified, so no model was saved. It changes {changed:,} of {images:,} answers, "
        f"which gives a bound of {tightest.bound:.2f}{about} against a budget of {tightest.limit:g}. {cure}"
    )


def checked_result(subject: Subject, plan: Report) -> Result:
    """Makes the result of --check, which has no model to save."""
    name, task, spec = subject.kind.name, subject.task, subject.original.spec
    report = {
        "format_version": SPEEDUP_REPORT_VERSION,
        "verdict": f"{name} gets tier {subject.tier}, and the task {task.name}{' is assumed' * (task.basis is None)}.",
        "model": name,
        "tier": subject.tier,
        "tier_explanation": subject.explanation,
        "task": task.reported,
        "task_assumed": task.basis is None,
        "input_shape": list(spec.preprocess.shape),
        "output_shape": list(spec.output_shape),
        "plan": plan,
        "notes": list(subject.original.notes),
    }
    return Result(subject.original.module, report, None)
