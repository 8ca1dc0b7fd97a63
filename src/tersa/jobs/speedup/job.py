"""`tersa.speedup`, from the user's model to a verified result."""

import hashlib
import math
import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tersa.adapt.importer import import_vit
from tersa.adapt.source import Source
from tersa.data.dataset import UNLABELLED
from tersa.data.listing import Listing
from tersa.deploy.atomic import check_destination, check_not_input, keeping_work, locked
from tersa.deploy.devices import find_device, torch_threads
from tersa.deploy.modules import original_run
from tersa.errors import TersaError
from tersa.jobs.kinds import Model, resolve
from tersa.jobs.options import check_batch_and_threads
from tersa.jobs.result import Result, Saved, checked_size, write_result
from tersa.jobs.speedup.backends import Backend, CudaBackend, OnnxBackend
from tersa.jobs.speedup.coverage import Coverage
from tersa.jobs.speedup.draft.findings import DraftFindings
from tersa.jobs.speedup.draft.job import Drafter
from tersa.jobs.speedup.draft.probes import Prober
from tersa.jobs.speedup.findings import Findings
from tersa.jobs.speedup.reference import Reference, reference_outputs, training_outputs
from tersa.jobs.speedup.sample import FEWEST_TO_DRAFT, Images, Sample, draw_sample
from tersa.jobs.speedup.search import Search, base_reduction
from tersa.jobs.speedup.selection import Selection
from tersa.jobs.speedup.store import SEARCH, Store, check_output
from tersa.jobs.speedup.verify import Verifier
from tersa.jobs.tasks import check_task, introduced
from tersa.jobs.tasks.base import Budget, InferenceTask, Tolerance
from tersa.jobs.tasks.classify import TopOneBudget
from tersa.jobs.train.cluster import Cluster
from tersa.measure.machine import describe_machine
from tersa.models.bit_depth import PixelRange, read_pixel_range
from tersa.models.preprocess import Preprocess
from tersa.models.vit import ViT
from tersa.nn import Site
from tersa.nn.reducers import find_reducer
from tersa.progress import notice, showing_progress
from tersa.report.speedup import render
from tersa.resources import default_threads

# Shares of the budget that a cut of tokens may spend, where no image shows what a deeper one would do.
SAMPLE_PHOTO_CUT, RARE_CLASS_CUT = 0.25, 0.1
MAX_RECOVER_MINUTES = 10_000
MAX_SPEEDUP = 10_000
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
    pixel_range: str | float | Sequence[float] | None = None,
    min_cosine: float = 0.97,
    min_neighbours: float = 0.9,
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
    """The fastest form of a vision transformer that stays within a budget, on this machine and at this batch size.

    A classifier's budget is `max_drop`, in points of top-1. An embedding model's is `min_cosine` and `min_neighbours`.
    With `min_speedup` in their place, it is the most accurate form that is so many times as fast as the original.
    `task` says what the outputs mean. For multilabel and regression, `max_drop` is in flips and in points of R².
    A classifier gets a `draft`, trained for `recover` minutes, if that makes it faster on average.
    With `output`, the folder is checked before the search and saved after it, and `resume` reuses its finished work.
    """
    started = time.monotonic()
    _check_ranges(
        max_drop=(max_drop, 100), min_cosine=(min_cosine, 1), min_neighbours=(min_neighbours, 1), seed=(seed, math.inf)
    )
    check_batch_and_threads(batch, threads)
    _check_method(reducer, draft, recover, images)
    _check_min_speedup(min_speedup, has_budget=(max_drop, min_cosine, min_neighbours) != (1, 0.97, 0.9))
    check_task(task)
    folder, levels = None if output is None else Path(output), read_pixel_range(pixel_range)
    if resume and not folder:
        raise TersaError("To resume, give the output folder of the earlier run.")
    target, threads = find_device(device), threads or default_threads()

    with locked(folder) if folder else nullcontext(), showing_progress(progress), torch_threads(threads):
        listed = Listing(Path(images)) if isinstance(images, str | os.PathLike) else images  # before a download
        kind = resolve(model_or_name, preprocess)
        if folder:
            check_not_input(folder, kind.given.folders)
            force = check_output(folder, resume, force)
        meaning = introduced((source := kind.source()).spec, task)
        source = _as_stated(source, meaning, levels)
        parameters = checked_size(source.spec)
        if folder:
            check_destination(folder, force, BYTES_PER_PARAMETER * parameters)
        if source.spec.fitted and (reducer or recover):
            raise TersaError("This model's weights are fitted to its reduction, so leave out --reducer and --recover.")
        vit = import_vit(source).reduced(base_reduction(source.spec))
        sample = draw_sample(listed, vit.spec, seed)
        notes = [*source.notes, *sample.notes]
        if vit.spec.fitted:
            notes.append("The model was trained with its reduction, so that stays, and only the precision is searched.")
        if recover and not meaning.classes:
            notes.append(f"There is no draft, as drafts are made for the task classify, and not {meaning.name}.")
        if draft := draft and bool(meaning.classes) and not vit.spec.fitted and max_drop > 0:
            draft = _can_draft(sample, target, notes)
        for note in filter(None, [sample.label_source, *notes]):
            notice(note)

        machine = describe_machine(target, threads)
        options = {"seed": seed, "batch": batch, "machine": machine}
        store = Store(folder, {"model": _digest(vit), "images": sample.digest, **options}, resume)
        backend: Backend = (
            OnnxBackend(vit, sample.search, threads) if target.type == "cpu" else CudaBackend(vit, target)
        )
        original = original_run(source, target)
        outputs = reference_outputs(original, backend, sample, store)
        sample = _without_wrong_labels(sample, outputs, notes)
        budget = _budget(meaning, Tolerance(max_drop, min_cosine, min_neighbours), outputs, sample, notes)

        search = Search(backend, budget, sample.search, outputs.search, batch, store)
        search.spendable = SAMPLE_PHOTO_CUT if sample.steered_by_crops and not min_speedup else 1
        search.explore([reducer] if reducer else SEARCHED_REDUCERS)
        counted = training_outputs(search, sample.training) if draft else outputs.of_own_images(sample)
        coverage = Coverage(meaning.counts(counted) if sample.own else np.zeros(0))
        notes += coverage.notes(meaning.labels or (), len(counted))
        if coverage.guarded and not min_speedup:
            search.tighten(RARE_CLASS_CUT)
        distilled = None
        if draft and isinstance(budget, TopOneBudget):
            prober = Prober(search, sample.training, counted, reducer or SEARCHED_REDUCERS[0], Cluster("cpu", threads))
            distilled = Drafter(prober, budget, recover, started + TRAINED_BY, seed, notes).run()
        selection = Selection(search, sample.calibration, outputs.calibration, distilled, threads)
        if min_speedup:
            candidates = selection.fast_enough(search.time(original, rounds=12) / min_speedup)
        else:
            candidates = selection.within_budget()
        calibrated = bool(sample.calibration)
        verifier = Verifier(backend, budget, sample.check, original, outputs.check, batch, calibrated, min_speedup)
        verified = verifier.first_to_pass(candidates)

        with keeping_work(store.folder):
            of_draft = DraftFindings(selection, verified) if distilled else None
            findings = Findings(source, meaning, sample, coverage, search, verifier, verified, of_draft)
            report = findings.report(kind.name, notes, machine, seed, time.monotonic() - started)
            texts = {"report.html": render(report, findings.pictures(), folder.name if folder else "FOLDER")}
            plan = verified.trial.plan
            saved = Saved(backend.model(plan), verified.onnx, plan.precision, batch, texts, {SEARCH: store.content()})
            result = Result(verified.model, report, saved, kind.given.folders)
            if folder:
                write_result(result, folder, force)
                store.remove()
    return result


def _as_stated(source: Source, task: InferenceTask, pixel_range: PixelRange | None) -> Source:
    """The saved model states the task that it was checked for."""
    stated = {"task": task.name, "labels": task.labels, "preprocess": source.spec.preprocess.with_range(pixel_range)}
    return replace(source, spec=source.spec.model_copy(update=stated))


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


def _check_ranges(**options: tuple[float, float]) -> None:
    for name, (value, highest) in options.items():
        if not 0 <= value <= highest:
            raise TersaError(f"{name.replace('_', '-')} must be from 0 to {highest}, not {value}.")


def _check_method(reducer: str | None, draft: bool, recover: float | None, images: Images) -> None:
    if reducer is not None and list(find_reducer(reducer)(Site(prefix=1, heads=2, width=64, keep=8)).parameters()):
        raise TersaError(f"The reducer {reducer} has weights to learn, so use it with `tersa train`.")
    _check_ranges(recover=(recover or 0, MAX_RECOVER_MINUTES))
    if recover and images is None:
        raise TersaError("recover distils on your own images. Pass a folder of them; they need no labels.")
    if recover and not draft:
        raise TersaError("--recover sets the draft's training time, so it does not go with --no-draft.")


def _check_min_speedup(min_speedup: float | None, has_budget: bool) -> None:
    if min_speedup is not None and not 1 <= min_speedup <= MAX_SPEEDUP:
        raise TersaError(f"min-speedup must be from 1 to {MAX_SPEEDUP}, not {min_speedup}.")
    if min_speedup and has_budget:
        raise TersaError("--min-speedup takes the place of an accuracy budget. Give one or the other.")


def _can_draft(sample: Sample, device: torch.device, notes: list[str]) -> bool:
    if device.type != "cpu":
        notes.append("There is no draft, as drafts are made only for the CPU.")
    elif not sample.calibration:
        notes.append(
            f"There is no draft, as that needs at least {FEWEST_TO_DRAFT} different images. With 1,000 or more, "
            "which need no labels, a draft can make a model of few classes several times faster still."
        )
    return device.type == "cpu" and bool(sample.calibration)


def _digest(vit: ViT) -> str:
    """The saved work is raw outputs, which no task changes. The pixel range shows in the images' digest."""
    digest = hashlib.sha256(vit.spec.model_dump_json(exclude={"task": True, "preprocess": {"pixel_range"}}).encode())
    for weight in vit.state_dict().values():
        digest.update(weight.contiguous().numpy())
    return digest.hexdigest()


def _without_wrong_labels(sample: Sample, outputs: Reference, notes: list[str]) -> Sample:
    """Labels that the original almost never gives belong to other classes, or are counted from 1."""
    labels = np.concatenate([sample.search.labels, sample.check.labels])
    right = (np.concatenate([outputs.search, outputs.check]).argmax(-1) == labels)[labels != UNLABELLED]
    if len(right) < 20 or right.mean() >= 0.05:
        return sample
    notes.append(
        f"The original gets {right.mean():.0%} of the labels right. They seem not to be its classes, and go unused."
    )
    return sample.unlabelled()
