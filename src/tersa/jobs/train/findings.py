"""A finished run, as its part of the report and as what is returned and saved."""

from typing import Any

from torch import nn

from tersa.adapt.compress.model import SETTINGS
from tersa.deploy.checked_export import CHECKED_BATCH, check_export
from tersa.deploy.language import SavedText
from tersa.deploy.modules import DeviceModule, OnnxModule
from tersa.jobs.result import Saved
from tersa.jobs.sources import public_name
from tersa.jobs.train.language import TextTrainer
from tersa.jobs.train.loop import Progress
from tersa.jobs.train.recipe import TEXT_OPTIONS
from tersa.jobs.train.trainer import Trainer
from tersa.measure.operations import count_gmacs, count_parameters
from tersa.models.build import AnyModel
from tersa.report.frame import Report
from tersa.report.tables import METRICS

Findings = tuple[Report, nn.Module, Saved | SavedText]


def on_images(trainer: Trainer[Any], model: AnyModel, run: Progress, notes: list[str]) -> Findings:
    examples, cluster = trainer.examples, trainer.cluster
    chosen = {name: getattr(trainer, name) for name in ("epochs", "augment", "precision")}
    chosen |= {"freeze": trainer.student.freeze, "views": trainer.views or None}
    chosen["teacher"] = trainer.recipe.teacher and public_name(trainer.recipe.teacher)
    if trainer.split == "validation" and run.best_epoch < len(run.history):
        last = f"{run.history[-1][f'validation_{trainer.metric}']:.1%} {METRICS[trainer.metric].name}"
        notes.append(
            f"Epoch {run.best_epoch} was chosen by these same images, which flatters it a little; the last epoch "
            f"scored {last}. A `test` split would give an unbiased figure."
        )
    inapplicable = {*trainer.inapplicable, *trainer.student.inapplicable, *TEXT_OPTIONS}
    report = {
        **trainer.final_report(model),
        "classes": list(examples.classes),
        "images": {
            "train": len(examples.train),
            "validation": len(examples.validation),
            "test": len(examples.test),
            "skipped": examples.skipped,
        },
        "options": trainer.recipe.model_dump(exclude=inapplicable) | chosen,
        **trainer.student.described(),
        "gmacs": count_gmacs(trainer.spec),
        "parameters": count_parameters(trainer.spec),
    }
    pixels = next(trainer.pixels(examples.train).batches([range(len(examples.train))[:CHECKED_BATCH]], 0))
    onnx = check_export(model.cpu().requires_grad_(), pixels.cpu().numpy())
    fast = OnnxModule(model.spec, onnx, cluster.threads) if onnx else DeviceModule(model, cluster.device, "fp32")
    return report, fast, Saved(model, onnx, "fp32", 1, {})


def on_text(trainer: TextTrainer, model: Any, run: Progress, notes: list[str]) -> Findings:
    corpus, recipe = trainer.corpus, trainer.recipe
    if trainer.split == "validation" and run.best_epoch < len(run.history):
        notes.append(
            f"Epoch {run.best_epoch} was chosen by this same text, which flatters it a little. A test.txt would give "
            "an unbiased figure."
        )
    chosen = {"precision": trainer.precision, "tokenizer": recipe.tokenizer and public_name(recipe.tokenizer)}
    report = {
        "task": "text",
        **trainer.final_report(model),
        "tokens": {"train": len(corpus.train), "scored": len(trainer.held_out)},
        "options": recipe.model_dump(include={*trainer.options, "seed"}) | chosen,
        "compression": getattr(model.config, SETTINGS, None),
        "parameters": model.num_parameters(),
    }
    model.tokenizer = trainer.tokenizer
    return report, model.eval(), SavedText(model, trainer.tokenizer, {})
