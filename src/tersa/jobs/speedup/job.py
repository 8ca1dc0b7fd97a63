"""`tersa.speedup`, from the user's model to a verified result."""

import hashlib
import math
import os
import time
from pathlib import Path

import numpy as np
import torch

from tersa.adapt.importer import import_vit
from tersa.data.dataset import UNLABELLED, Listing
from tersa.deploy.atomic import check_destination, check_outside
from tersa.deploy.devices import find_device, torch_threads
from tersa.deploy.modules import original_run
from tersa.deploy.session import default_threads
from tersa.errors import TersaError
from tersa.jobs.kinds import Model, resolve
from tersa.jobs.options import check_batch_and_threads
from tersa.jobs.result import Result, Saved, checked_size
from tersa.jobs.speedup.backends import Backend, CudaBackend, OnnxBackend
from tersa.jobs.speedup.budget import Budget, EmbeddingBudget, TopOneBudget
from tersa.jobs.speedup.draft.findings import DraftFindings
from tersa.jobs.speedup.draft.guards import RARE_SPENDABLE, guarded_classes
from tersa.jobs.speedup.draft.job import Drafter
from tersa.jobs.speedup.draft.probes import Prober
from tersa.jobs.speedup.findings import Findings
from tersa.jobs.speedup.reference import Reference, reference_outputs, training_outputs
from tersa.jobs.speedup.sample import FEWEST_TO_DRAFT, Images, Sample, draw_sample
from tersa.jobs.speedup.search import Search, base_reduction
from tersa.jobs.speedup.selection import Selection
from tersa.jobs.speedup.store import SEARCH, Store, check_output
from tersa.jobs.speedup.verify import Verifier
from tersa.jobs.train.cluster import Cluster
from tersa.measure.fidelity import fit_temperature
from tersa.measure.machine import describe_machine
from tersa.models.preprocess import Preprocess
from tersa.models.vit import ViT
from tersa.nn import Site
from tersa.nn.reducers import find_reducer
from tersa.progress import notice, showing_progress
from tersa.report.speedup import render

FEWEST_TO_CALIBRATE = 50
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
    folder = None if output is None else Path(output)
    if folder:
        force = check_output(folder, resume, force)
    elif resume:
        raise TersaError("To resume, give the output folder of the earlier run.")
    listed = Listing(Path(images)) if isinstance(images, str | os.PathLike) else images  # before a download
    if folder and isinstance(listed, Listing):
        check_outside(listed.path, folder)
    target, threads = find_device(device), threads or default_threads()

    with showing_progress(progress), torch_threads(threads):
        kind = resolve(model_or_name, preprocess)
        parameters = checked_size((source := kind.source()).spec)
        if folder:
            check_destination(folder, force, BYTES_PER_PARAMETER * parameters)
        if source.spec.fitted and (reducer or recover):
            raise TersaError("This model's weights are fitted to its reduction, so leave out --reducer and --recover.")
        vit = import_vit(source).reduced(base_reduction(source.spec))
        sample = draw_sample(listed, vit.spec, seed)
        notes = [*source.notes, *sample.notes]
        if vit.spec.fitted:
            notes.append("The model was trained with its reduction, so that stays, and only the precision is searched.")
        if vit.labels is None and (max_drop != 1 or recover):
            notes.append(
                "This model gives embeddings, so it gets no draft, and --min-cosine and --min-neighbours set its "
                "budget, not --max-drop."
            )
        if draft := draft and len(vit.labels or ()) > 1 and not vit.spec.fitted and max_drop > 0:
            draft = _can_draft(sample, target, notes)
        for note in notes:
            notice(note)

        machine = describe_machine(target, threads)
        options = {"seed": seed, "batch": batch, "machine": machine}
        store = Store(folder, {"model": _digest(vit), "images": sample.digest, **options}, resume)
        backend: Backend = (
            OnnxBackend(vit, sample.search, threads) if target.type == "cpu" else CudaBackend(vit, target)
        )
        original = original_run(source, target)
        outputs = reference_outputs(original, backend, sample, store)
        budget: Budget = EmbeddingBudget(min_cosine, min_neighbours)
        if vit.labels is not None:
            sample = _without_wrong_labels(sample, outputs, notes)
            budget = TopOneBudget(max_drop, _temperature(outputs.search, sample.search.labels))

        search = Search(backend, budget, sample.search, outputs.search, batch, store)
        search.explore([reducer] if reducer else SEARCHED_REDUCERS)
        drafter = None
        if draft and isinstance(budget, TopOneBudget):
            logits = training_outputs(search, sample.training)
            if guarded_classes(logits) and not min_speedup:
                search.tighten(RARE_SPENDABLE)
            prober = Prober(search, sample.training, logits, reducer or SEARCHED_REDUCERS[0], Cluster("cpu", threads))
            drafter = Drafter(prober, budget, recover, started + TRAINED_BY, seed, notes)
        selection = Selection(
            search, sample.calibration, outputs.calibration, drafter.run() if drafter else None, threads
        )
        if min_speedup:
            candidates = selection.fast_enough(search.time(original, rounds=12) / min_speedup)
        else:
            candidates = selection.within_budget()
        calibrated = bool(sample.calibration)
        verifier = Verifier(backend, budget, sample.check, original, outputs.check, batch, calibrated, min_speedup)
        verified = verifier.first_to_pass(candidates)

        of_draft = DraftFindings(drafter, selection, verified) if drafter else None
        findings = Findings(source, sample, search, verifier, verified, of_draft)
        report = findings.report(kind.name, notes, machine, seed, time.monotonic() - started)
        page, plan = render(report, findings.pictures(), folder.name if folder else "FOLDER"), verified.trial.plan
        saved = Saved(
            backend.model(plan), verified.onnx, plan.precision, batch, {"report.html": page}, {SEARCH: store.content()}
        )
        result = Result(verified.model, report, saved)
    if folder:
        result.save(folder, force)
        store.remove()
    return result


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
    digest = hashlib.sha256(vit.spec.model_dump_json().encode())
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


def _temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    known = labels != UNLABELLED
    return fit_temperature(logits[known], labels[known]) if known.sum() >= FEWEST_TO_CALIBRATE else 1.0
