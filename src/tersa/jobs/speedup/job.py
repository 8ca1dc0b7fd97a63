"""`tersa.speedup`, from the user's model to a verified result."""

import json
import math
import os
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import safetensors.torch
from torch import nn

from tersa.adapt.importer import ModelLike, import_vit
from tersa.data.dataset import UNLABELLED
from tersa.data.images import find_images
from tersa.deploy.atomic import check_destination, write_folder
from tersa.deploy.folder import MANIFEST, ONNX, WEIGHTS, manifest_bytes
from tersa.deploy.modules import find_device, torch_threads
from tersa.deploy.session import default_threads
from tersa.errors import TersaError
from tersa.jobs.options import check_batch_and_threads
from tersa.jobs.sources import open_source, original_run
from tersa.jobs.speedup.backends import Backend, CudaBackend, OnnxBackend
from tersa.jobs.speedup.budget import Budget, EmbeddingBudget, TopOneBudget
from tersa.jobs.speedup.findings import Findings
from tersa.jobs.speedup.sample import Images, Sample, draw_sample
from tersa.jobs.speedup.search import Search
from tersa.jobs.speedup.verify import Verifier
from tersa.measure.fidelity import fit_temperature
from tersa.measure.operations import count_parameters
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Reduction
from tersa.models.vit import ViT
from tersa.nn.reducers import REDUCERS, find_reducer
from tersa.progress import notice, showing_progress
from tersa.report.speedup import Report, render

MAX_PARAMETERS = 500_000_000  # one ONNX file holds 2 GB
FEWEST_TO_CALIBRATE = 50
ORIGINAL_BATCH = 4


@dataclass(frozen=True)
class SpeedupResult:
    model: nn.Module
    report: Report
    _vit: ViT = field(repr=False)
    _onnx: bytes = field(repr=False)
    _page: str = field(repr=False)

    def save(self, folder: str | os.PathLike[str], force: bool = False) -> None:
        """Writes the folder whole or not at all. An existing Tersa folder is replaced only with `force`."""
        files = {WEIGHTS: safetensors.torch.save(self._vit.state_dict()), ONNX: self._onnx}
        files[MANIFEST] = manifest_bytes(
            self._vit.spec, self.report["chosen"]["precision"], self.report["batch"], files
        )
        files |= {"report.json": json.dumps(self.report, indent=1).encode(), "report.html": self._page.encode()}
        write_folder(Path(folder), files, force)


def speedup(
    model_or_name: ModelLike,
    images: Images = None,
    max_drop: float = 1.0,
    *,
    min_cosine: float = 0.97,
    min_neighbours: float = 0.9,
    batch: int = 1,
    reducer: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    seed: int = 0,
    preprocess: Preprocess | None = None,
    output: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: bool = True,
) -> SpeedupResult:
    """The fastest form of a vision transformer that stays within a budget, on this machine and at this batch size.

    A classifier's budget is `max_drop`, in points of top-1. An embedding model's is `min_cosine` and `min_neighbours`.
    With `output`, the folder is checked before the search and saved after it.
    """
    started = time.monotonic()
    _check_ranges(
        max_drop=(max_drop, 100), min_cosine=(min_cosine, 1), min_neighbours=(min_neighbours, 1), seed=(seed, math.inf)
    )
    check_batch_and_threads(batch, threads)
    if reducer is not None:
        find_reducer(reducer)
    if output is not None:
        check_destination(Path(output), force)
    if isinstance(images, str | os.PathLike):
        find_images(Path(images))  # before a download
        if output is not None and Path(images).resolve().is_relative_to(Path(output).resolve()):
            raise TersaError(f"{images} is inside {output}, which would be replaced. Save to another folder.")
    target, threads = find_device(device), threads or default_threads()

    with showing_progress(progress), torch_threads(threads):
        source = open_source(model_or_name, preprocess)
        if (parameters := count_parameters(source.spec)) > MAX_PARAMETERS:
            raise TersaError(
                f"The model has {parameters:,} parameters. One ONNX file holds {MAX_PARAMETERS:,} (ViT-L fits)."
            )
        if output is not None:
            check_destination(Path(output), force, size=5 * parameters)
        vit = import_vit(source).reduced(Reduction())
        sample = draw_sample(images, vit.spec, seed)
        notes = [*source.notes, *sample.notes]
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
        trials = search.candidates([reducer] if reducer else list(REDUCERS))
        verified = Verifier(backend, budget, sample.check, original, check_outputs, batch).first_to_pass(trials)
        findings = Findings(source, sample, search, verified, check_outputs)
        name = type(model_or_name).__name__ if isinstance(model_or_name, nn.Module) else _public_name(model_or_name)
        report = findings.report(name, notes, target, threads, seed, time.monotonic() - started)
        page = render(report, findings.pictures())
        result = SpeedupResult(verified.model, report, vit.reduced(verified.trial.plan.reduction), verified.onnx, page)
    if output is not None:
        result.save(output, force)
    return result


def _check_ranges(**options: tuple[float, float]) -> None:
    for name, (value, highest) in options.items():
        if not 0 <= value <= highest:
            raise TersaError(f"{name.replace('_', '-')} must be from 0 to {highest}, not {value}.")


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


def _public_name(model: str | os.PathLike[str]) -> str:
    """Reports get passed around, so a folder appears without the path to it."""
    return Path(model).resolve().name if Path(model).is_dir() else os.fspath(model)
