"""`tersa.verify`: whether a shipped folder keeps its budget on new images."""

import json
import os
import time
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from tersa.adapt.classes import Classes
from tersa.data.images import Pictures
from tersa.data.listing import Listing
from tersa.deploy.atomic import locked, write_file
from tersa.deploy.devices import find_device, torch_threads
from tersa.deploy.folder import is_saved
from tersa.deploy.modules import original_run
from tersa.errors import TersaError
from tersa.jobs.calls import Call
from tersa.jobs.speedup.baseline import profiles
from tersa.jobs.speedup.certify import at_best, certificate_of, disputes, evidence
from tersa.jobs.speedup.findings import changed_pictures, changes
from tersa.jobs.speedup.images import Part
from tersa.jobs.speedup.labels import read_labels, with_labels
from tersa.jobs.speedup.options import check_ranges
from tersa.jobs.speedup.reference import batch_for, check_outputs
from tersa.jobs.speedup.review import PAGE, Review
from tersa.jobs.speedup.sample import Sample, draw_sample, most_images
from tersa.jobs.speedup.work import read_history, work_folder
from tersa.jobs.verify.drift import drift
from tersa.jobs.verify.original import find_original
from tersa.jobs.verify.served import serve
from tersa.jobs.verify.shipped import Shipped
from tersa.kinds import Model
from tersa.measure.drift import Profile
from tersa.measure.machine import describe_machine
from tersa.options import check_batch_and_threads, public_name
from tersa.progress import notice, showing_progress
from tersa.report.frame import Report
from tersa.report.review import SAVED_AS
from tersa.report.verdict import certificate_text
from tersa.report.verify import VERIFY_REPORT_VERSION, render
from tersa.resources import default_threads
from tersa.tasks import introduced
from tersa.tasks.base import Budget, DecisionBudget, InferenceTask


def verify(
    folder: str | os.PathLike[str],
    images: Pictures,
    *,
    original: "Model | None" = None,
    weights: str | os.PathLike[str] | None = None,
    classes: Classes | None = None,
    labels: str | os.PathLike[str] | None = None,
    max_drop: float | None = None,
    min_cosine: float | None = None,
    min_neighbours: float | None = None,
    min_recall: float | None = None,
    device: str = "cpu",
    threads: int | None = None,
    output: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Report:
    """Runs a folder from `speedup` and its original on new images. Its `certificate` has the `verdict`.

    That is certified, broken or undecided, against the folder's own budget unless another is given.
    `original`, `weights` and `classes` name the original, where the folder neither holds it nor can find it.
    `device` is where the original runs, and a folder of the target cuda too.
    With `output`, that folder gets the report and the review. The folder that is checked never changes.
    """
    call, started = Call(verify, dict(locals())), time.monotonic()
    limits = {"min_cosine": min_cosine, "min_neighbours": min_neighbours, "min_recall": min_recall}
    check_ranges(max_drop=(max_drop or 0, 100), **{name: (value or 0, 1) for name, value in limits.items()})
    check_batch_and_threads(None, threads)
    place = find_device(device)
    threads = threads or default_threads()
    shipped = Shipped.read(Path(folder))
    reports = None if output is None else Path(output)
    if reports:
        _check_output(reports, shipped.folder)

    with locked(reports) if reports else nullcontext(), showing_progress(progress), torch_threads(threads):
        task, notes = introduced(shipped.manifest.spec, None), list[str]()
        tolerance = shipped.tolerance(task, max_drop=max_drop, **limits)
        listed = Listing(Path(images)) if isinstance(images, str | os.PathLike) else images
        run = original_run(find_original(shipped, task, original, weights, classes, notes), place)
        sample = _new_images(listed, task, shipped.folder, notes)
        given = None if labels is None else read_labels(Path(labels), sample, task)

        notice(f"Running the original on {len(sample.images):,} images")
        expected = check_outputs(sample.images, sample.images.outputs(run, batch_for(place), "Running the original"))
        sample = with_labels(replace(sample, images=replace(sample.images, original=expected)), given)
        del run  # so that the two models are never in memory together
        new = sample.images
        served = serve(shipped, task, new, device, threads, notes)

        budget = task.budget(tolerance, expected, [])
        changed = budget.changed(expected, served.outputs)
        certificate = _certificate(shipped, served.outputs, new, budget, changed, most_images(task))
        disputed = disputes(served.outputs, new, budget) if isinstance(budget, DecisionBudget) else {}
        review = Review(task, sample, new, disputed, given)
        shares = {"passed_on": ~served.accepted, "changed": np.isin(np.arange(len(new)), changed)}
        now = profiles(new, task) | {name: Profile.of(flags) for name, flags in shares.items()}
        report: Report = {
            "format_version": VERIFY_REPORT_VERSION,
            "job": "verify",
            "model": public_name(folder),
            "task": task.reported,
            "certificate": certificate,
            "quality": {name: asdict(x) for name, x in budget.quality(expected, served.outputs, new.labels).items()},
            "class_ious": task.class_rows(expected, served.outputs),
            "drift": drift(shipped.profiles, now, task),
            **served.figures(shipped),
            "review": {"images": len(disputed), "file": reports and review.file(reports).name} if disputed else None,
            "changed": changes(new, served.outputs, changed, task),
            "images": {"repeated": sample.repeated, "skipped": sample.skipped},
            "notes": sample.notes + notes,
            "machine": describe_machine(find_device(served.device), threads),
            "seconds": round(time.monotonic() - started),
        }
        report["verdict"] = certificate_text(report)
        if reports:
            write_file(reports / "report.json", json.dumps(report, indent=1).encode())
            page = render(report, changed_pictures(new, served.outputs, changed, task), reports.name)
            write_file(reports / "report.html", page.encode())
            review.write(reports, call.repeated(labels=SAVED_AS, progress=True))
    return report


def _check_output(reports: Path, folder: Path) -> None:
    """Only the files of an earlier `verify` are replaced."""
    if reports.resolve().is_relative_to(folder.resolve()) or is_saved(reports):
        raise TersaError(f"{reports} is in a model's folder, which `verify` never changes. Choose another with -o.")
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if json.loads((reports / "report.json").read_bytes())["job"] == "verify":
            return
    for path in reports / "report.json", reports / "report.html", reports / PAGE:
        if path.exists():
            raise TersaError(f"{path} is not from `verify`, and would be replaced. Choose another folder with -o.")
    if reports.is_file():
        raise TersaError(f"{reports} is a file. Choose a folder with -o.")


def _new_images(images: Pictures | Listing, task: InferenceTask, folder: Path, notes: list[str]) -> Sample:
    """Those that the folder was made with would flatter it."""
    work = work_folder(folder)
    earlier = read_history(work).seen
    sample = draw_sample(images, task, 0, earlier, only_new=True)
    if not sample.images:
        raise TersaError(f"{folder} was made with all of these images. Give it new ones.")
    if sample.repeated:
        notes.append(f"Images left out, as {folder.name} was made with them or their near-copies: {sample.repeated:,}.")
    if not earlier.digests.size:
        notes.append(f"There is no record in {work.name}, so none of these is assumed to have made the model.")
    if len(sample.images) < len(sample.listed) > most_images(task):
        notes.append(f"Of the {len(sample.listed):,} images, {most_images(task):,} at most were drawn at random.")
    return replace(sample, images=sample.images[-sample.validation :])


def _certificate(
    shipped: Shipped, outputs: np.ndarray, images: Part, budget: Budget, changed: list[int], most: int
) -> dict[str, Any]:
    """A model that labels certified may change many answers. Only labels can show that it is broken."""
    certificate = certificate_of(outputs, images, budget)
    hoped = at_best(outputs, images, budget) if isinstance(budget, DecisionBudget) else certificate
    breach = (hoped if shipped.used_labels else certificate).breach()
    verdict = "certified" if certificate.certified else "broken" if breach else "undecided"
    needed = certificate.images_needed() if verdict == "undecided" else None
    found = {"verdict": verdict, **evidence(certificate, images, changed), "breach": None}
    if breach:
        condition, least = breach
        found |= condition.described() | {"breach": condition.shown(least)}
    return found | {
        "more_images": needed - len(images) if needed and needed <= most else None,
        "labels_could_certify": hoped.certified and not certificate.certified,
    }
