"""`tersa.predict`: a model's answers for files and folders."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tersa.data.images import find_images
from tersa.data.stream import Stream
from tersa.errors import TersaError
from tersa.jobs.runners import Model, open_runner
from tersa.progress import notice


def predict(
    model: Model,
    images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    top: int = 1,
    batch: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Iterator[dict[str, Any]]:
    """Yields `file`, `label` and `score` per readable image; then `label_2`, `score_2`, ... up to `top`.

    An embedding model yields an `embedding`, with None for the label and the score.
    """
    if top < 1:
        raise TersaError(f"top must be at least 1, not {top}.")
    paths = [images] if isinstance(images, str | os.PathLike) else images
    files = [file for path in paths for file in find_images(Path(path))]
    with open_runner(model, batch, device, threads) as runner:
        stream, labels = Stream(files, runner.spec.preprocess, "Predicting"), runner.spec.labels
        for position, output in runner.outputs(stream):
            row: dict[str, Any] = {"file": str(files[position]), "label": None, "score": None}
            if labels is None:
                row["embedding"] = output.tolist()
            else:
                scores = np.exp(output - output.max())
                for rank, index in enumerate(np.argsort(-output, kind="stable")[:top], 1):
                    suffix = f"_{rank}" if rank > 1 else ""
                    row[f"label{suffix}"], row[f"score{suffix}"] = labels[index], float(scores[index] / scores.sum())
            yield row
    if stream.skipped:
        notice(f"Skipped {len(stream.skipped)} of {len(files)} images.")
