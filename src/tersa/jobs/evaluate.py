"""`tersa.evaluate`: a classifier's accuracy, a detector's average precision, or a language model's perplexity."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from tersa.data.boxes.examples import read_held_out
from tersa.data.boxes.found import Found
from tersa.data.boxes.listing import BoxListing
from tersa.data.dataset import Listing
from tersa.data.stream import Stream
from tersa.errors import TersaError
from tersa.jobs.kinds import Model, resolve
from tersa.jobs.kinds.base import Runner
from tersa.jobs.options import check_batch_and_threads, refuse_options
from tersa.measure.detection import detection_figures
from tersa.measure.intervals import share_estimate


def evaluate(
    model: Model,
    data: str | os.PathLike[str],
    *,
    batch: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
    context: int | None = None,
    kv_budget: int | None = None,
    phi: str | None = None,
    max_tokens: int | None = None,
    tokenizer: Any = None,
) -> dict[str, Any]:
    """Scores the test split, else the validation split, else all of the data. Accuracies run from 0 to 1."""
    check_batch_and_threads(batch, threads)
    kind = resolve(model, for_inference=True)
    if kind.takes == "text":
        from tersa.jobs.text.evaluate import evaluate_text  # a saved classifier needs no torch

        return evaluate_text(kind, Path(data), batch, device, threads, context, kv_budget, phi, max_tokens, tokenizer)
    reason = f"{kind.name} is no language model that Tersa could find"
    refuse_options(reason, context=context, kv_budget=kv_budget, phi=phi, max_tokens=max_tokens, tokenizer=tokenizer)
    listing = (BoxListing if kind.gives == "boxes" else Listing)(Path(data))  # before a download
    with kind.running(batch, device, threads) as runner:
        return _detection(runner, listing) if isinstance(listing, BoxListing) else _classification(runner, listing)


def _detection(runner: Runner, listing: BoxListing) -> dict[str, Any]:
    classes, preprocess = runner.spec.labels or (), runner.spec.preprocess
    split, scenes, notes, skipped = read_held_out(listing, classes)
    outputs = runner.outputs(Stream([scene.path for scene in scenes], preprocess, "Evaluating"))
    found = [Found.of(rows, preprocess, scenes[position].size) for position, rows, _ in outputs]
    counts = {"images": len(scenes), "boxes": sum(len(scene.boxes) for scene in scenes), "skipped": len(skipped)}
    return detection_figures(scenes, found, classes) | {"split": split, **counts, "notes": notes}


def _classification(runner: Runner, listing: Listing) -> dict[str, Any]:
    if runner.spec.labels is None:
        raise TersaError(
            "This model gives embeddings, not classes, so it has no top-1. Use `tersa predict` for its vectors."
        )
    whole = listing.matched(runner.spec.labels)
    splits = {"test": whole.split("test"), "validation": whole.split("validation"), "all": whole}
    name = next((name for name, split in splits.items() if split.labelled()), None)
    if name is None:
        raise TersaError(
            " ".join([*whole.notes, f"{listing.path} has no labels for this model."])
            + " Keep the images in one folder per class, or list them in a labels.csv."
        )
    split = splits[name]
    labelled = split.labelled()
    stream = Stream(labelled.pictures, runner.spec.preprocess, "Evaluating")
    ranks = np.array(
        [
            np.argsort(-logits, kind="stable").tolist().index(labelled.labels[position])
            for position, logits, _ in runner.outputs(stream)
        ]
    )
    top1 = share_estimate(ranks == 0)
    return {
        "top1": top1.value,
        "top1_interval": [top1.low, top1.high],
        "top5": float((ranks < 5).mean()),
        "split": name,
        "images": len(ranks),
        "unlabelled": len(split) - len(labelled),
        "skipped": len(stream.skipped),
        "notes": whole.notes,
    }
