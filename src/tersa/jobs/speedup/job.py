"""`tersa.speedup`, from the user's model to a verified result."""

import hashlib
import math
import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import cast

import numpy as np

from tersa.adapt.classes import Classes
from tersa.data.dataset import UNLABELLED
from tersa.data.listing import Listing
from tersa.deploy.atomic import check_destination, check_not_input, keeping_work, locked
from tersa.deploy.devices import find_device, torch_threads
from tersa.deploy.folder import DEFAULT_TARGET
from tersa.deploy.modules import original_run
from tersa.deploy.targets import find_target
from tersa.errors import TersaError
from tersa.jobs.kinds import Model, resolve
from tersa.jobs.options import check_batch_and_threads
from tersa.jobs.result import Result, Saved, write_result
from tersa.jobs.speedup.backends import Backend
from tersa.jobs.speedup.coverage import Coverage
from tersa.jobs.speedup.draft.findings import DraftFindings
from tersa.jobs.speedup.draft.job import Training
from tersa.jobs.speedup.findings import Findings
from tersa.jobs.speedup.options import check_method, check_min_speedup, check_ranges, check_tier, why_no_draft
from tersa.jobs.speedup.reference import Reference, reference_outputs, training_outputs
from tersa.jobs.speedup.sample import FEWEST_TO_DRAFT, Images, Sample, draw_sample
from tersa.jobs.speedup.selection import Selection
from tersa.jobs.speedup.store import SEARCH, Store, check_output, earlier_run
from tersa.jobs.speedup.tiers import Tier, find_tier
from tersa.jobs.speedup.verify import Verifier
from tersa.jobs.tasks import check_task, introduced
from tersa.jobs.tasks.base import Budget, DecisionBudget, InferenceTask, Tolerance
from tersa.jobs.train.cluster import Cluster
from tersa.measure.machine import describe_machine
from tersa.measure.operations import count_parameters
from tersa.models.bit_depth import read_pixel_range
from tersa.models.preprocess import Preprocess
from tersa.progress import notice, showing_progress
from tersa.report.card import model_card
from tersa.report.frame import REPORT_VERSION, Report
from tersa.report.speedup import render
from tersa.resources import default_threads

# Shares of the budget that a cut of tokens may spend, where no image shows what a deeper one would do.
SAMPLE_PHOTO_CUT, RARE_CLASS_CUT = 0.25, 0.1
RECALL_BELOW_NEIGHBOURS = 0.1  # by default, so that one option loosens both
BYTES_PER_PARAMETER = 5  # in the saved folder: float32 and int8
TRAINED_BY = 12 * 60  # seconds from the start, by default
# The first is the one to beat. The rest need training, or save no more time than `topk`.
SEARCHED_REDUCERS = ["peaks", "ward", "tome", "evit", "topk"]


def speedup(
    model_or_name: Model,
    images: Images = None,
    max_drop: float = 1.0,
    *,
    task: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    classes: Classes | None = None,
    image_size: int | None = None,
    check: bool = False,
    target: str = DEFAULT_TARGET,
    pixel_range: str | float | Sequence[float] | None = None,
    min_cosine: float = 0.97,
    min_neighbours: float = 0.9,
    min_recall: float | None = None,
    min_speedup: float | None = None,
    batch: int = 1,
    reducer: str | None = None,
    draft: bool = True,
    recover: float | None = None,
    device: str = "cpu",
    threads: int | None = None,
    seed: int = 0,
    preprocess: Preprocess | None = None,
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
    force: bool = False,
    progress: bool = True,
) -> Result:
    """The fastest form of an image model that stays within a budget, on this machine and at this batch size.

    A classifier's budget is `max_drop`, in points of top-1. An embedding's is `min_cosine`, `min_neighbours` and
    `min_recall`. With `min_speedup` in their place, it is the most accurate form that is so many times as fast.
    `task` says what the outputs mean. For multilabel and regression, `max_drop` is in flips and in points of R².
    `weights` is a checkpoint for the named architecture. `classes` names the outputs, or makes CLIP a classifier.
    `target` is the runtime that the model is made for, and timed and verified in.
    With `check`, nothing is searched, and the report has only the model's tier and task.
    A classifier gets a `draft`, trained for `recover` minutes, if that makes it faster on average.
    With `output`, the folder is checked before the search and saved after it, and `resume` reuses its finished work.
    """
    started = time.monotonic()
    check_ranges(
        max_drop=(max_drop, 100), min_cosine=(min_cosine, 1), min_neighbours=(min_neighbours, 1), seed=(seed, math.inf)
    )
    check_ranges(min_recall=(min_recall or 0, 1))
    check_batch_and_threads(batch, threads)
    check_method(reducer, draft, recover, images)
    check_min_speedup(
        min_speedup, has_budget=(max_drop, min_cosine, min_neighbours, min_recall) != (1, 0.97, 0.9, None)
    )
    check_task(task)
    folder, levels = None if output is None or check else Path(output), read_pixel_range(pixel_range)
    recall = max(round(min_neighbours - RECALL_BELOW_NEIGHBOURS, 6), 0) if min_recall is None else min_recall
    if resume and not folder and not check:
        raise TersaError("To resume, give the output folder of the earlier run.")
    runtime = find_target(target)
    place, threads = find_device(runtime.prepare(device)), threads or default_threads()

    with locked(folder) if folder else nullcontext(), showing_progress(progress), torch_threads(threads):
        listed = Listing(Path(images)) if isinstance(images, str | os.PathLike) else images  # before a download
        kind = resolve(model_or_name, preprocess, weights=weights, classes=classes, image_size=image_size, task=task)
        if folder:
            check_not_input(folder, kind.given.folders)
            force = check_output(folder, resume, force, runtime.files)
        meaning = introduced((tier := find_tier(kind)).original.spec, task)
        notice(f"Tier {tier.number}. {tier.explanation}")
        if check:
            return _checked(kind.name, tier, meaning)
        # The saved model states the task that it was checked for.
        tier = tier.stated(
            task=meaning.name, labels=meaning.labels, preprocess=meaning.spec.preprocess.with_range(levels)
        )
        check_tier(tier, place, reducer, recover)
        if folder:
            check_destination(folder, force, BYTES_PER_PARAMETER * count_parameters(tier.original.spec))
        # A multilabel search that had no calibration set goes on with the images split as they were.
        earlier = earlier_run(folder) if folder and resume and meaning.name == "multilabel" else None
        sample = draw_sample(listed, tier.original.spec, seed, calibrated=earlier is None or "task" in earlier)
        notes = [*tier.original.notes, *sample.notes]
        if tier.fitted:
            notes.append("The model was trained with its reduction, so that stays, and only the precision is searched.")
        if no_draft := why_no_draft(draft and max_drop > 0, tier, meaning, place):
            notes += [f"There is no draft. {no_draft}"] if recover or place.type != "cpu" else []
        elif not sample.calibration:
            notes.append(
                f"There is no draft, as that needs at least {FEWEST_TO_DRAFT} different images. With 1,000 or more, "
                "which need no labels, a draft can make a model of few classes several times faster still."
            )
        for note in filter(None, [sample.label_source, *notes]):
            notice(note)

        machine = describe_machine(place, threads)
        options = {"seed": seed, "batch": batch, "machine": machine}
        if len(meaning.spec.output_shape) > 1 or (meaning.name == "multilabel" and sample.calibration):
            options["task"] = meaning.name  # as it decides which outputs are kept
        backend = tier.backend(sample.search, place, threads, runtime)
        store = Store(folder, {"model": _digest(backend), "images": sample.digest, **options}, resume)
        original = original_run(tier.original, place)
        outputs = reference_outputs(original, backend, sample, store)
        sample = _without_wrong_labels(sample, outputs, notes)
        budget = _budget(meaning, Tolerance(max_drop, min_cosine, min_neighbours, recall), outputs, sample, notes)

        search = tier.search(backend, budget, sample.search, outputs.search, batch, store)
        search.spendable = SAMPLE_PHOTO_CUT if sample.steered_by_crops and not min_speedup else 1
        search.explore([reducer] if reducer else SEARCHED_REDUCERS)
        draft, decisions = bool(sample.calibration) and not no_draft, cast(DecisionBudget, budget)
        counted = training_outputs(search, decisions, sample.training) if draft else outputs.of_own_images(sample)
        coverage = Coverage(meaning.counts(counted) if sample.own else np.zeros(0))
        notes += coverage.notes(meaning.labels or (), len(counted))
        if coverage.guarded and not min_speedup:
            search.tighten(RARE_CLASS_CUT)
        drafted = None
        if draft:
            cluster, deadline = Cluster("cpu", threads), started + TRAINED_BY
            training = Training(reducer or SEARCHED_REDUCERS[0], cluster, recover, deadline, seed, notes)
            drafted = tier.draft(search, decisions, sample.training, counted, training)
        selection = Selection(search, sample.calibration, outputs.calibration, drafted)
        if min_speedup:
            candidates = selection.fast_enough(search.time(original, rounds=12) / min_speedup)
        else:
            candidates = selection.within_budget()
        calibrated = bool(sample.calibration)
        verifier = Verifier(backend, budget, sample.check, original, outputs.check, batch, calibrated, min_speedup)
        verified = verifier.first_to_pass(candidates)

        with keeping_work(store.folder):
            of_draft = DraftFindings(selection, verified) if drafted else None
            findings = Findings(tier, meaning, sample, coverage, search, verifier, verified, of_draft, no_draft)
            report = findings.report(kind.name, notes, machine, seed, time.monotonic() - started)
            saved = _saved(findings, report, folder.name if folder else "FOLDER", store)
            result = Result(verified.model, report, saved, kind.given.folders)
            if folder:
                write_result(result, folder, force)
                store.remove()
    return result


def _saved(findings: Findings, report: Report, folder: str, store: Store) -> Saved:
    backend, verified = findings.search.backend, findings.verified
    target, plan = backend.target, verified.trial.plan
    return Saved(
        backend.to_save(plan, verified.model),
        verified.files,
        plan.precision,
        findings.search.batch,
        {"report.html": render(report, findings.pictures(), folder, target.recipe(folder, bool(plan.draft)))},
        {SEARCH: store.content()},
        target.name,
        model_card(report, target.recipe(".", bool(plan.draft)), verified.files),
    )


def _checked(name: str, tier: Tier, task: InferenceTask) -> Result:
    spec = tier.original.spec
    report = {
        "format_version": REPORT_VERSION,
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


def _budget(task: InferenceTask, tolerance: Tolerance, outputs: Reference, sample: Sample, notes: list[str]) -> Budget:
    if np.allclose(outputs.search, outputs.search[0], rtol=1e-5, atol=0):
        raise TersaError(
            "The model gives the same output for every image, so no budget could fail. Check that its head is "
            "trained, and that the images differ."
        )
    budget = task.budget(tolerance, outputs.search, sample.search.labels, notes)
    if not budget.can_fail(outputs.search):
        notes.append(warning := "This budget is so wide that no model could fail it, so it protects nothing.")
        notice(warning, always=True)
    return budget


def _digest(backend: Backend) -> str:
    digest = hashlib.sha256()
    for part in backend.identity():
        digest.update(cast(bytes, part))
    return digest.hexdigest()


def _without_wrong_labels(sample: Sample, outputs: Reference, notes: list[str]) -> Sample:
    """Labels that the original almost never gives belong to other classes, or are counted from 1."""
    labels = np.concatenate([sample.search.labels, sample.check.labels])
    if (labels == UNLABELLED).all():
        return sample
    right = (np.concatenate([outputs.search, outputs.check]).argmax(-1) == labels)[labels != UNLABELLED]
    if len(right) < 20 or right.mean() >= 0.05:
        return sample
    notes.append(
        f"The original gets {right.mean():.0%} of the labels right. They seem not to be its classes, and go unused."
    )
    return sample.unlabelled()
