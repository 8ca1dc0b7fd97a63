"""`tersa.speedup`, from the user's model to a verified result."""

import math
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from tersa.adapt.importer import ModelLike, import_vit
from tersa.data.dataset import UNLABELLED, Listing
from tersa.deploy.atomic import check_destination, check_outside
from tersa.deploy.devices import find_device, torch_threads
from tersa.deploy.session import default_threads
from tersa.errors import TersaError
from tersa.jobs.options import check_batch_and_threads
from tersa.jobs.result import Result, Saved, check_size
from tersa.jobs.sources import open_source, original_run, public_name
from tersa.jobs.speedup.backends import Backend, CudaBackend, OnnxBackend
from tersa.jobs.speedup.budget import Budget, EmbeddingBudget, TopOneBudget
from tersa.jobs.speedup.findings import Findings
from tersa.jobs.speedup.recovery.job import Recovery
from tersa.jobs.speedup.sample import FEWEST_TO_SPLIT, Images, Sample, draw_sample
from tersa.jobs.speedup.search import Search, base_reduction
from tersa.jobs.speedup.verify import Verifier
from tersa.jobs.train.cluster import Cluster
from tersa.measure.fidelity import fit_temperature
from tersa.models.preprocess import Preprocess
from tersa.nn import Site
from tersa.nn.reducers import find_reducer
from tersa.progress import notice, showing_progress
from tersa.report.speedup import render

FEWEST_TO_CALIBRATE = 50
ORIGINAL_BATCH = 4
MAX_RECOVER_MINUTES = 10_000
# The first is the one to beat. The rest need training, or save no more time than `topk`.
SEARCHED_REDUCERS = ["peaks", "ward", "tome", "evit", "topk"]


def speedup(
    model_or_name: ModelLike,
    images: Images = None,
    max_drop: float = 1.0,
    *,
    min_cosine: float = 0.97,
    min_neighbours: float = 0.9,
    batch: int = 1,
    reducer: str | None = None,
    recover: float | None = None,
    device: str = "cpu",
    threads: int | None = None,
    seed: int = 0,
    preprocess: Preprocess | None = None,
    output: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: bool = True,
) -> Result:
    """The fastest form of a vision transformer that stays within a budget, on this machine and at this batch size.

    A classifier's budget is `max_drop`, in points of top-1. An embedding model's is `min_cosine` and `min_neighbours`.
    `recover` allows that many more minutes, to distil on the images and then cut deeper.
    With `output`, the folder is checked before the search and saved after it.
    """
    started = time.monotonic()
    _check_ranges(
        max_drop=(max_drop, 100), min_cosine=(min_cosine, 1), min_neighbours=(min_neighbours, 1), seed=(seed, math.inf)
    )
    check_batch_and_threads(batch, threads)
    _check_method(reducer, recover, images)
    if output is not None:
        check_destination(Path(output), force)
    listed = Listing(Path(images)) if isinstance(images, str | os.PathLike) else images  # before a download
    if output is not None and isinstance(listed, Listing):
        check_outside(listed.path, Path(output))
    target, threads = find_device(device), threads or default_threads()

    with showing_progress(progress), torch_threads(threads):
        source = open_source(model_or_name, preprocess)
        check_size(source.spec, output, force)
        if source.spec.fitted and (reducer or recover):
            raise TersaError("This model's weights are fitted to its reduction, so leave out --reducer and --recover.")
        vit = import_vit(source).reduced(base_reduction(source.spec))
        sample = draw_sample(listed, vit.spec, seed, with_spare=bool(recover))
        if recover and sample.borrowed:
            raise TersaError(f"recover needs at least {FEWEST_TO_SPLIT} different images, and 500 or more are better.")
        notes = [*source.notes, *sample.notes]
        if vit.spec.fitted:
            notes.append("The model was trained with its reduction, so that stays, and only the precision is searched.")
        for note in notes:
            notice(note)

        original = original_run(source, target)
        notice(f"Running the original on {len(sample.search)} images to steer by and {len(sample.check)} to check with")
        search_outputs = sample.search.outputs(original, ORIGINAL_BATCH, "Original, first part")
        check_outputs = sample.check.outputs(original, ORIGINAL_BATCH, "Original, second part")
        budget: Budget
        if vit.labels is None:
            budget = EmbeddingBudget(min_cosine, min_neighbours)
            if max_drop != 1:
                notes.append(
                    "This model gives embeddings, so --min-cosine and --min-neighbours set its budget, not --max-drop."
                )
        else:
            sample = _without_wrong_labels(sample, search_outputs, check_outputs, notes)
            budget = TopOneBudget(max_drop, _temperature(search_outputs, sample.search.labels))

        backend: Backend = (
            OnnxBackend(vit, sample.search, threads) if target.type == "cpu" else CudaBackend(vit, target)
        )
        search = Search(backend, budget, sample.search, search_outputs, batch)
        search.explore([reducer] if reducer else SEARCHED_REDUCERS)
        recovery = None
        if recover:
            try:
                recovery = Recovery(search, sample.spare, Cluster(device, threads), seed).run(recover)
            except TersaError as error:  # what the search has found is still worth saving
                notes.append(f"Recovery stopped. {error}")
        verifier = Verifier(backend, budget, sample.check, original, check_outputs, batch)
        verified = verifier.first_to_pass(search.candidates())
        if recover and verified.trial.plan.weights == "original":
            notes.append("Recovery gave no faster model within the budget, so the weights are the original's.")
        findings = Findings(source, sample, search, verified, check_outputs, recovery)
        report = findings.report(public_name(model_or_name), notes, target, threads, seed, time.monotonic() - started)
        page, plan = render(report, findings.pictures()), verified.trial.plan
        saved = Saved(backend.model(plan), verified.onnx, plan.precision, batch, {"report.html": page})
        result = Result(verified.model, report, saved)
    if output is not None:
        result.save(output, force)
    return result


def _check_ranges(**options: tuple[float, float]) -> None:
    for name, (value, highest) in options.items():
        if not 0 <= value <= highest:
            raise TersaError(f"{name.replace('_', '-')} must be from 0 to {highest}, not {value}.")


def _check_method(reducer: str | None, recover: float | None, images: Images) -> None:
    if reducer is not None and list(find_reducer(reducer)(Site(prefix=1, heads=2, width=64, keep=8)).parameters()):
        raise TersaError(f"The reducer {reducer} has weights to learn, so use it with `tersa train`.")
    _check_ranges(recover=(recover or 0, MAX_RECOVER_MINUTES))
    if recover and images is None:
        raise TersaError("recover distils on your own images. Pass a folder of them; they need no labels.")


def _without_wrong_labels(
    sample: Sample, search_outputs: np.ndarray, check_outputs: np.ndarray, notes: list[str]
) -> Sample:
    """Labels that the original almost never gives belong to other classes, or are counted from 1."""
    labels = np.concatenate([sample.search.labels, sample.check.labels])
    right = (np.concatenate([search_outputs, check_outputs]).argmax(-1) == labels)[labels != UNLABELLED]
    if len(right) < 20 or right.mean() >= 0.05:
        return sample
    notes.append(
        f"The original gets {right.mean():.0%} of the labels right. They seem not to be its classes, and go unused."
    )
    search, check = (replace(part, labels=np.full(len(part), UNLABELLED)) for part in (sample.search, sample.check))
    return replace(sample, search=search, check=check)


def _temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    known = labels != UNLABELLED
    return fit_temperature(logits[known], labels[known]) if known.sum() >= FEWEST_TO_CALIBRATE else 1.0
