"""`tersa.train`, from a model and labelled images to a saved classifier or detector."""

import os
import time
from pathlib import Path
from typing import Any

from tersa.adapt.importer import ModelLike
from tersa.deploy.atomic import check_destination, check_outside
from tersa.deploy.modules import DeviceModule, OnnxModule, torch_threads
from tersa.errors import TersaError
from tersa.jobs.options import check_batch_and_threads
from tersa.jobs.result import CHECKED_BATCH, Result, Saved, check_export, check_size
from tersa.jobs.sources import public_name
from tersa.jobs.train.checkpoint import LOG, Checkpoint, log_text
from tersa.jobs.train.cluster import Cluster
from tersa.jobs.train.loop import Progress
from tersa.jobs.train.recipe import Recipe, read_recipe
from tersa.jobs.train.trainer import Trainer
from tersa.jobs.train.workshop import Workshop
from tersa.measure.machine import describe_machine
from tersa.measure.operations import count_gmacs, count_parameters
from tersa.models.build import AnyModel
from tersa.models.preprocess import Preprocess
from tersa.progress import notice, showing_progress
from tersa.report.frame import REPORT_VERSION, Report
from tersa.report.tables import METRICS
from tersa.report.train import render, verdict

BYTES_PER_PARAMETER = 32  # two checkpoints while one replaces the other, each with the best weights and Adam's moments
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
    """Trains a classifier or a detector of `data`. The `options` are those of `tersa train`.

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
        check_size(trainer.spec, output, force, BYTES_PER_PARAMETER)
        checkpoint = Checkpoint(folder, trainer.identity(chosen.seed, MAY_CHANGE)) if folder else None
        if checkpoint and resume and checkpoint.exists():
            checkpoint.progress()  # refuses another run's before the long work
        trainer.student.check()
        cluster.wait()
        if checkpoint and not resume and cluster.leads:
            checkpoint.remove()
        cluster.wait()

        examples, task = trainer.examples, "Detecting" if trainer.spec.detects else "Classifying into"
        sizes = f"{len(examples.train)} images to train on and {len(examples.validation)} to validate with"
        for note in (*notes, f"{task} {len(examples.classes)} classes, with {sizes}"):
            notice(note)
        model, run = trainer.fit(chosen.seed, checkpoint)
        report = _report(trainer, model, run, notes)
        pixels = next(trainer.pixels(examples.train).batches([range(len(examples.train))[:CHECKED_BATCH]], 0))
        onnx = check_export(model.cpu().requires_grad_(), pixels.cpu().numpy())
    report |= {"model": public_name(model_or_name), "data": public_name(data)}
    report["seconds"] = round(time.monotonic() - started)
    report = {"verdict": verdict(report), **report}
    texts = {"report.html": render(report), LOG: log_text(run.history)}
    fast = OnnxModule(model.spec, onnx, cluster.threads) if onnx else DeviceModule(model, cluster.device, "fp32")
    result = Result(fast, report, Saved(model, onnx, "fp32", 1, texts))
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


def _report(trainer: Trainer[Any], model: AnyModel, run: Progress, notes: list[str]) -> Report:
    examples, cluster, split = trainer.examples, trainer.cluster, trainer.examples.held_out[0]
    chosen = {name: getattr(trainer, name) for name in ("epochs", "augment", "precision")}
    chosen |= {"freeze": trainer.student.freeze, "views": trainer.views or None}
    chosen["teacher"] = trainer.recipe.teacher and public_name(trainer.recipe.teacher)
    if split == "validation" and run.best_epoch < len(run.history):
        last = f"{run.history[-1][f'validation_{trainer.metric}']:.1%} {METRICS[trainer.metric]}"
        notes.append(
            f"Epoch {run.best_epoch} was chosen by these same images, which flatters it a little; the last epoch "
            f"scored {last}. A `test` split would give an unbiased figure."
        )
    return {
        "format_version": REPORT_VERSION,
        **trainer.final_report(model),
        "split": split,
        "notes": notes,
        "best_epoch": run.best_epoch,
        "history": run.history,
        "classes": list(examples.classes),
        "images": {
            "train": len(examples.train),
            "validation": len(examples.validation),
            "test": len(examples.test),
            "skipped": examples.skipped,
        },
        "options": trainer.recipe.model_dump(exclude={*trainer.inapplicable, *trainer.student.inapplicable}) | chosen,
        **trainer.student.described(),
        "gmacs": count_gmacs(trainer.spec),
        "parameters": count_parameters(trainer.spec),
        "machine": describe_machine(cluster.device, cluster.threads) | {"processes": cluster.size},
    }
