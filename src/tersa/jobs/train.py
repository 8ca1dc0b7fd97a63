"""`tersa.train`, from a model and its data to a saved classifier, detector or language model."""

import os
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from tersa.data.training import TrainingData
from tersa.deploy.atomic import check_destination, check_not_input, keeping_work, locked
from tersa.deploy.result import Result, write_result
from tersa.errors import TersaError
from tersa.kinds import Model, resolve
from tersa.measure.machine import describe_machine
from tersa.models.devices import torch_threads
from tersa.models.preprocess import Preprocess
from tersa.options import check_batch_and_threads, public_name
from tersa.progress import notice, showing_progress
from tersa.report.frame import REPORT_VERSION
from tersa.report.train import render, verdict
from tersa.training.checkpoint import LOG, Checkpoint, log_text
from tersa.training.choice import choose_task
from tersa.training.cluster import Cluster
from tersa.training.recipe import Options, read_recipe

MAY_CHANGE = {"learning_rate", "precision"}  # on resuming, as they are the cures for a loss that turned NaN


def train(
    model_or_name: Model,
    data: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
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
    started, chosen = time.monotonic(), Options.checked((read_recipe(Path(recipe)) if recipe else {}) | options)
    check_batch_and_threads(None, threads)
    cluster, model = Cluster(device, threads), resolve(model_or_name, preprocess)
    target = None if output is None else Path(output)
    inputs = (*model.paths, *(Path(name) for name in (chosen.teacher, chosen.tokenizer) if name))
    with (
        locked(target) if target and cluster.leads else nullcontext(),
        showing_progress(progress and cluster.leads),
        torch_threads(cluster.threads),
    ):
        folder = _checkpoint_folder(target, inputs, resume, force)
        task = choose_task(model, TrainingData(Path(data)), chosen, cluster)
        if target:
            check_destination(target, force, task.disk_bytes(), (*task.saves, "report.json", "report.html", LOG))
        checkpoint = Checkpoint(folder, task.identity(chosen.seed, MAY_CHANGE)) if folder else None
        if checkpoint and resume and checkpoint.exists():
            checkpoint.progress()  # refuses another run's before the long work
        task.check()
        cluster.wait()
        if checkpoint and not resume and cluster.leads:
            checkpoint.remove()
        cluster.wait()

        for note in (task.summary(), *task.notes):
            notice(note)
        trained, run = task.fit(chosen.seed, checkpoint)
        with keeping_work(folder):
            found, module, saved = task.finish(trained, run)
            report = {
                "format_version": REPORT_VERSION,
                **found,
                "split": task.split,
                "notes": task.notes,
                "best_epoch": run.best_epoch,
                "history": run.history,
                "machine": describe_machine(cluster.device, cluster.threads) | {"processes": cluster.size},
                "model": model.name,
                "data": public_name(data),
                "seconds": round(time.monotonic() - started),
            }
            report = {"verdict": verdict(report), **report}
            texts = {"report.html": render(report), LOG: log_text(run.history)}
            result = Result(module, report, replace(saved, texts=texts), inputs)
            if target and checkpoint and cluster.leads:
                write_result(result, target, force)
                checkpoint.remove()
    return result


def _checkpoint_folder(output: Path | None, inputs: tuple[Path, ...], resume: bool, force: bool) -> Path | None:
    if output is None:
        if resume:
            raise TersaError("To resume, give the output folder of the run that stopped.")
        return None
    check_not_input(output, inputs)
    check_destination(output, force)
    folder = Path(f"{os.path.normpath(output)}.checkpoint")
    if folder.exists() and not folder.is_dir():
        raise TersaError(f"{folder} is a file, where the checkpoints would go. Choose another name for the output.")
    if folder.exists() and any(folder.glob("[!.]*")) and not (resume or force):
        raise TersaError(f"{folder} holds an unfinished run. Go on with --resume, or start afresh with --force.")
    return folder
