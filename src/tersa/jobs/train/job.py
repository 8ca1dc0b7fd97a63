"""`tersa.train`, from a pretrained model and labelled images to a saved classifier."""

import os
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tersa.adapt.importer import ModelLike, import_vit
from tersa.data.examples import read_examples
from tersa.deploy.atomic import check_destination, check_outside
from tersa.deploy.modules import OnnxModule, torch_threads
from tersa.errors import TersaError
from tersa.jobs.options import check_batch_and_threads
from tersa.jobs.result import CHECKED_BATCH, Result, Saved, check_export, check_size
from tersa.jobs.sources import open_source, public_name
from tersa.jobs.train.checkpoint import LOG, Checkpoint, log_text
from tersa.jobs.train.classify import Trainer
from tersa.jobs.train.cluster import Cluster
from tersa.jobs.train.loop import Progress
from tersa.jobs.train.recipe import Recipe
from tersa.measure.intervals import share_estimate
from tersa.measure.machine import describe_machine
from tersa.measure.operations import count_gmacs, count_parameters
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Reduction
from tersa.models.vit import ViT
from tersa.progress import notice, showing_progress
from tersa.report.frame import REPORT_VERSION, Report
from tersa.report.train import render, verdict

BYTES_PER_PARAMETER = 32  # two checkpoints while one replaces the other, each with the best weights and Adam's moments
MAY_CHANGE = {"learning_rate", "precision"}  # on resuming, as they are the cures for a loss that turned NaN


def train(
    model_or_name: ModelLike,
    data: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
    force: bool = False,
    device: str | None = None,
    threads: int | None = None,
    preprocess: Preprocess | None = None,
    progress: bool = True,
    **options: Any,
) -> Result:
    """Fine-tunes a vision transformer as a classifier of `data`. The `options` are those of `tersa train`.

    With `output`, checkpoints go to the folder beside it that ends in .checkpoint, until the model is saved.
    """
    started, recipe = time.monotonic(), Recipe.checked(options)
    check_batch_and_threads(None, threads)
    folder = _checkpoint_folder(Path(data), output, resume, force)
    cluster = Cluster(device, threads)
    with showing_progress(progress and cluster.leads), torch_threads(cluster.threads):
        examples = read_examples(Path(data), recipe.max_images)
        source = open_source(model_or_name, preprocess)
        check_size(source.spec, output, force, BYTES_PER_PARAMETER)
        trainer = Trainer(import_vit(source), examples, recipe, cluster)
        notes = [*source.notes, *examples.notes]
        del source
        checkpoint = Checkpoint(folder, trainer.identity(recipe.seed, MAY_CHANGE)) if folder else None
        if checkpoint and resume and checkpoint.exists():
            checkpoint.progress()  # refuses another run's before the long work
        trainer.check_reducer()
        cluster.wait()
        if checkpoint and not resume and cluster.leads:
            checkpoint.remove()
        cluster.wait()

        sizes = f"{len(examples.train)} images to train on and {len(examples.validation)} to validate with"
        for note in (*notes, f"Classifying into {len(examples.classes)} classes, with {sizes}"):
            notice(note)
        vit, run = trainer.fit(recipe.seed, checkpoint)
        report = _report(trainer, vit, run, notes)
        pixels = next(trainer.pixels(examples.train).batches([range(len(examples.train))[:CHECKED_BATCH]], 0))
        onnx = check_export(vit.cpu().requires_grad_(), pixels.cpu().numpy())
    report |= {"model": public_name(model_or_name), "data": public_name(data)}
    report["seconds"] = round(time.monotonic() - started)
    report = {"verdict": verdict(report), **report}
    texts = {"report.html": render(report), LOG: log_text(run.history)}
    result = Result(OnnxModule(vit.spec, onnx, cluster.threads), report, Saved(vit, onnx, "fp32", 1, texts))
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


def _report(trainer: Trainer, vit: ViT, run: Progress, notes: list[str]) -> Report:
    """Scores the final model from the pixels, in float32, as it will be saved."""
    examples, cluster, spec = trainer.examples, trainer.cluster, vit.spec
    split, data = examples.held_out
    scores = trainer.score(vit, data, trainer.pixels(data), "fp32")
    confusion = Counter(zip(data.labels, scores.answers.tolist(), strict=True))
    chosen = {name: getattr(trainer, name) for name in ("epochs", "freeze", "augment", "precision")}
    unreduced = spec.model_copy(update={"reduction": Reduction(shortcut=False), "clca": None})
    if split == "validation" and run.best_epoch < len(run.history):
        notes.append(
            f"Epoch {run.best_epoch} was chosen by these same images, which flatters it a little; the last epoch "
            f"scored {run.history[-1]['validation_top1']:.1%}. A `test` split would give an unbiased figure."
        )
    return {
        "format_version": REPORT_VERSION,
        "task": "classification",
        "top1": asdict(share_estimate(scores.hits)),
        "split": split,
        "notes": notes,
        "best_epoch": run.best_epoch,
        "history": run.history,
        "classes": list(examples.classes),
        "confusion": [[*pair, count] for pair, count in sorted(confusion.items())],
        "images": {
            "train": len(examples.train),
            "validation": len(examples.validation),
            "test": len(examples.test),
            "skipped": examples.skipped,
        },
        "options": trainer.recipe.model_dump() | chosen | {"views": trainer.views or None},
        "reduction": spec.reduction.model_dump(mode="json") | {"patches": spec.architecture.patches},
        "clca": spec.clca and spec.clca.model_dump(mode="json"),
        "gmacs": count_gmacs(spec),
        "unreduced_gmacs": count_gmacs(unreduced),
        "parameters": count_parameters(spec),
        "machine": describe_machine(cluster.device, cluster.threads) | {"processes": cluster.size},
    }
