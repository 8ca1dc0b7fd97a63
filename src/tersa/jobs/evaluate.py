"""`tersa.evaluate`: a classifier's accuracy on labelled images."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from tersa.data.dataset import Listing
from tersa.data.stream import Stream
from tersa.errors import TersaError
from tersa.jobs.runners import Model, open_runner
from tersa.measure.intervals import share_estimate


def evaluate(
    model: Model,
    data: str | os.PathLike[str],
    *,
    batch: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> dict[str, Any]:
    """Top-1 and top-5, from 0 to 1, on the test split, else the validation split, else all of the data."""
    listing = Listing(Path(data))  # before a download
    with open_runner(model, batch, device, threads) as runner:
        if runner.spec.labels is None:
            raise TersaError(
                "This model gives embeddings, not classes, so it has no top-1. Use `tersa predict` for its vectors."
            )
        whole = listing.matched(runner.spec.labels)
        splits = {"test": whole.split("test"), "validation": whole.split("validation"), "all": whole}
        name = next((name for name, split in splits.items() if split.labelled()), None)
        if name is None:
            raise TersaError(
                " ".join([*whole.notes, f"{data} has no labels for this model."])
                + " Keep the images in one folder per class, or list them in a labels.csv."
            )
        split = splits[name]
        labelled = split.labelled()
        stream = Stream(labelled.pictures, runner.spec.preprocess, "Evaluating")
        ranks = np.array(
            [
                np.argsort(-logits, kind="stable").tolist().index(labelled.labels[position])
                for position, logits in runner.outputs(stream)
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
