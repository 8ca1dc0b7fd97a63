"""`tersa.train`, from a model and its data to a saved classifier, detector or language model."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from tersa.adapt.importer import ModelLike
from tersa.deploy.atomic import check_destination, check_outside
from tersa.deploy.devices import torch_threads
from tersa.errors import TersaError
from tersa.jobs.options import check_batch_and_threads
from tersa.jobs.result import Result, check_size
from tersa.jobs.sources import public_name
from tersa.jobs.train import findings
from tersa.jobs.train.checkpoint import BYTES_PER_PARAMETER, LOG, Checkpoint, log_text
from tersa.jobs.train.cluster import Cluster
from tersa.jobs.train.recipe import Recipe, read_recipe
from tersa.jobs.train.trainer import Trainer
from tersa.jobs.train.workshop import Workshop
from tersa.measure.machine import describe_machine
from tersa.models.preprocess import Preprocess
from tersa.progress import notice, showing_progress
from tersa.report.frame import REPORT_VERSION
from tersa.report.train import render, verdict

MAY_CHANGE = {"learning_rate", "precision"}  # on resuming, as they are the cures for a loss that turned NaN


def train(
    model_or_name: ModelLike,
    data: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    recipe: str | os.PathLike[str] | None = None,
    resume: bool = False,
    force: bool = False,
    device: str | None = None,
    threads: int | None = None,
    preprocess: Preprocess | None = None,
    progress: bool = True,
    **options: Any,
) -> Result:
    """Trains a classifier, a detector or a language model on `data`. The `options` are those of `tersa train`.

    They override those of a `recipe` file. With `output`, checkpoints go to the folder beside it that ends in
    .checkpoint, until the model is saved.
    """
    started, chosen = time.monotonic(), Recipe.checked((read_recipe(Path(recipe)) if recipe else {}) | options)
    check_batch_and_threads(None, threads)
    folder = _checkpoint_folder(Path(data), output, resume, force)
    cluster = Cluster(device, threads)
    with showing_progress(progress and cluster.leads), torch_threads(cluster.threads):
        workshop = Workshop(cluster, preprocess)
        trainer, notes = workshop.trainer(model_or_name, Path(data), chosen), workshop.notes
        if isinstance(trainer, Trainer):
            check_size(trainer.spec, output, force, BYTES_PER_PARAMETER)
        elif output is not None:
            check_destination(Path(output), force, trainer.disk_bytes())
        checkpoint = Checkpoint(folder, trainer.identity(chosen.seed, MAY_CHANGE)) if folder else None
        if checkpoint and resume and checkpoint.exists():
            checkpoint.progress()  # refuses another run's before the long work
        if isinstance(trainer, Trainer):
            trainer.student.check()
        cluster.wait()
        if checkpoint and not resume and cluster.leads:
            checkpoint.remove()
        cluster.wait()

        for note in (*notes, trainer.summary()):
            notice(note)
        model, run = trainer.fit(chosen.seed, checkpoint)
        finish: Any = findings.on_images if isinstance(trainer, Trainer) else findings.on_text
        found, module, saved = finish(trainer, model, run, notes)
    report = {
        "format_version": REPORT_VERSION,
        **found,
        "split": trainer.split,
        "notes": notes,
        "best_epoch": run.best_epoch,
        "history": run.history,
        "machine": describe_machine(cluster.device, cluster.threads) | {"processes": cluster.size},
        "model": public_name(model_or_name),
        "data": public_name(data),
        "seconds": round(time.monotonic() - started),
    }
    report = {"verdict": verdict(report), **report}
    result = Result(module, report, replace(saved, texts={"report.html": render(report), LOG: log_text(run.history)}))
    if output is not None and checkpoint and cluster.leads:
        result.save(output, force)
        checkpoint.remove()
    return result


def _checkpoint_folder(data: Path, output: str | os.PathLike[str] | None, resume: bool, force: bool) -> Path | None:
    if output is None:
        if resume:
            raise TersaError("To resume, give the output folder of the run that stopped.")
        return None
    check_destination(Path(output), force)
    check_outside(data, Path(output))
    folder = Path(f"{os.path.normpath(output)}.checkpoint")
    if folder.exists() and not folder.is_dir():
        raise TersaError(f"{folder} is a file, where the checkpoints would go. Choose another name for the output.")
    if folder.exists() and any(folder.glob("[!.]*")) and not (resume or force):
        raise TersaError(f"{folder} holds an unfinished run. Go on with --resume, or start afresh with --force.")
    return folder
