"""`tersa.verify`: whether a shipped folder keeps its budget on new images."""

import json
import os
import time
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from tersa.adapt.running import original_batch, original_run
from tersa.adapt.usage import Classes
from tersa.certify.budget import named_limits
from tersa.certify.classes import NO_CONDITION
from tersa.certify.copies import by_answers, by_pixels, check_reading, one_of_each_group
from tersa.certify.evidence import Evidence
from tersa.certify.history import History
from tersa.certify.images import ImageSet
from tersa.certify.labels import read_labels, with_labels
from tersa.certify.profiles import profiles
from tersa.certify.review import PAGE, Review
from tersa.certify.sample import Sample, draw_new, listing_of
from tersa.certify.verdict import verdict
from tersa.data.fast_decoding import FastDecoding
from tersa.data.images import Pictures
from tersa.data.label_options import LabelOptions
from tersa.data.listing import Listing
from tersa.data.near_copies import Seen
from tersa.deploy.atomic import locked, write_file
from tersa.deploy.folder import is_saved
from tersa.deploy.opening import target_of
from tersa.deploy.resume import work_folder
from tersa.errors import TersaError
from tersa.jobs.verify.drift import drift
from tersa.jobs.verify.original import find_original
from tersa.jobs.verify.served import serve
from tersa.jobs.verify.shipped import Shipped
from tersa.kinds import Model
from tersa.measure.drift import Profile
from tersa.measure.machine import describe_machine
from tersa.models.devices import find_device, torch_threads
from tersa.models.spec import Run
from tersa.options import check_batch_and_threads, public_name
from tersa.progress import notice, showing_progress
from tersa.report.calls import Call
from tersa.report.frame import Report
from tersa.report.review import SAVED_AS
from tersa.report.verdict import certificate_text
from tersa.report.verify import VERIFY_REPORT_VERSION, render
from tersa.resources import default_threads
from tersa.tasks import introduced
from tersa.tasks.base import InferenceTask


def verify(
    folder: str | os.PathLike[str],
    images: Pictures,
    *,
    original: "Model | None" = None,
    weights: str | os.PathLike[str] | None = None,
    classes: Classes | None = None,
    labels: str | os.PathLike[str] | None = None,
    folder_labels: bool = True,
    masks: str | os.PathLike[str] | None = None,
    ignore: int | None = None,
    reduce_labels: bool | None = None,
    near_copies: str | None = None,
    max_drop: float | None = None,
    max_distance: float | None = None,
    min_cosine: float | None = None,
    min_neighbours: float | None = None,
    min_recall: float | None = None,
    device: str | None = None,
    threads: int | None = None,
    output: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Report:
    """Runs a folder from `speedup` and its original on new images. Its `certificate` has the `verdict`.

    That is certified, exact, broken or undecided, against the folder's own budget unless another is given.
    The options for labels and masks are as for `speedup`. `near_copies`, `ignore` and `reduce_labels` are the folder's
    own by default.
    `original`, `weights` and `classes` name the original, where the folder neither holds it nor can find it.
    `device` is where the original runs, and a folder of the target cuda too. By default it is the folder's.
    With `output`, that folder gets the report and the review. The folder that is checked never changes.
    """
    call, started = Call(verify, dict(locals())), time.monotonic()
    limits = named_limits(call.arguments)
    check_reading(near_copies)
    check_batch_and_threads(None, threads)
    threads = threads or default_threads()
    shipped = Shipped.read(Path(folder))
    target = target_of(shipped.folder, shipped.manifest)
    place = find_device(device := device or target.usual_device())
    if target.made_for == place.type:
        target.prepare(device)
    reports = None if output is None else Path(output)
    if reports:
        _check_output(reports, shipped.folder)

    with locked(reports) if reports else nullcontext(), showing_progress(progress), torch_threads(threads):
        task, notes = introduced(shipped.original_spec, None), list[str]()
        as_before = {name: value for name, value in shipped.first.masks if call.arguments[name] is None}
        task.read_labels_as(LabelOptions.among(call.arguments | as_before))
        tolerance, near_copies = shipped.tolerance(task, limits), near_copies or shipped.first.near_copies
        listed, earlier = listing_of(images), History.read(work_folder(shipped.folder)).seen
        run = original_run(find_original(shipped, task, original, weights, classes, notes), place)
        sample = _new_images(listed, task, target.decoding(), shipped.folder, earlier, notes)
        given = None if labels is None else read_labels(Path(labels), sample)

        notice(f"Running the original on {len(sample.images):,} images")
        reference = partial(_original_outputs, run=run, batch=original_batch(place))
        sample = replace(sample, images=sample.images.answered_by(reference))
        noise_floor = task.noise_floor(sample.images, reference)
        del run, reference  # so that the two models are never in memory together
        budget = task.budget(tolerance, sample.images.original, [])
        sample = by_answers(*by_pixels(sample, earlier, near_copies), lambda some: some.original)
        new = with_labels(sample.images, given, task, budget, sample.notes)
        evidence = Evidence(task, budget, new, one_of_each_group(new, used=earlier.groups))
        if near_copies and not len(evidence.independent):
            raise TersaError(f"{folder} was made with near-copies of all of these images. Give it new ones.")
        served = serve(shipped, task, new, device, threads, notes)

        certificate = verdict(evidence, served.outputs, shipped.standing, near_copies)
        changed, disputed = evidence.changed(served.outputs), evidence.disputes(served.outputs)
        quality = evidence.quality(served.outputs) | noise_floor
        notes += _findings(evidence, shipped) + task.findings(budget, quality, new.original)
        review = Review(task, sample.listed, new, disputed, given)
        shares = {"passed_on": ~served.accepted, "changed": np.isin(np.arange(len(new)), changed)}
        now = profiles(new, task) | {name: Profile.of(flags) for name, flags in shares.items()}
        report: Report = {
            "format_version": VERIFY_REPORT_VERSION,
            "job": "verify",
            "model": public_name(folder),
            "task": task.reported,
            "certificate": certificate,
            "quality": {name: asdict(x) for name, x in quality.items()},
            "class_ious": [],
            task.class_table: task.class_rows(new.original, served.outputs, new.labels),
            "rare_classes": evidence.coverage.lacking_names,
            "drift": drift(shipped.profiles, now, task),
            **served.figures(shipped),
            "review": {"images": len(disputed), "file": reports and review.file(reports).name} if disputed else None,
            "changed": evidence.changes(served.outputs, changed),
            "images": {"repeated": sample.repeated, "skipped": sample.skipped},
            "notes": sample.notes + sample.caveats + notes,
            "machine": describe_machine(find_device(served.device), threads),
            "seconds": round(time.monotonic() - started),
        }
        report["verdict"] = certificate_text(report)
        if reports:
            write_file(reports / "report.json", json.dumps(report, indent=1).encode())
            page = render(report, evidence.changed_pictures(served.outputs, changed), reports.name)
            write_file(reports / "report.html", page.encode())
            review.write(reports, call.repeated(labels=SAVED_AS, progress=True))
    return report


def _original_outputs(images: ImageSet, run: Run, batch: int) -> np.ndarray:
    return images.for_the_original().outputs(run, batch, "Running the original")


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


def _new_images(
    images: Pictures | Listing,
    task: InferenceTask,
    decoding: FastDecoding,
    folder: Path,
    earlier: Seen,
    notes: list[str],
) -> Sample:
    """Those that the folder was made with would flatter it."""
    sample = draw_new(images, task, earlier.digests, decoding)
    if not sample.images:
        which = " outside the training split" * sample.beside_training
        raise TersaError(f"{folder} was made with all of these images{which}. Give it new ones.")
    if sample.repeated:
        notes.append(f"Images left out, as {folder.name} was made with them: {sample.repeated:,}.")
    if not earlier.digests.size:
        record = work_folder(folder).name
        notes.append(f"There is no record in {record}, so none of these is assumed to have made the model.")
    if len(sample.images) == task.most_images < len(sample.listed):
        notes.append(f"Of the {len(sample.listed):,} images, {task.most_images:,} were drawn at random.")
    return sample


def _findings(evidence: Evidence, shipped: Shipped) -> list[str]:
    """What the images cannot show."""
    notes = []
    if copies := len(evidence.images) - len(evidence.independent):
        notes.append(
            f"Images that are near-copies of others, or of those that made the model: {copies:,}. Their losses count, "
            "but they add no confidence."
        )
    if evidence.coverage.lacking:
        allowed = evidence.allows(shipped.standing.mild)
        notes.append(evidence.coverage.note(NO_CONDITION if allowed else "this model cannot be certified"))
    return notes
