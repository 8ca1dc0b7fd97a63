"""`tersa.predict`: a model's answers for files and folders."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tersa.data.boxes.found import Found
from tersa.data.images import find_images, read_image, upright_size
from tersa.data.stream import Stream
from tersa.deploy.atomic import check_writable, write_file
from tersa.errors import TersaError
from tersa.jobs.kinds import Model, resolve
from tersa.jobs.options import check_batch_and_threads
from tersa.progress import notice
from tersa.report.drawing import draw_caption, draw_found

Row = dict[str, Any]

CORNERS = "xmin", "ymin", "xmax", "ymax"
DRAWN_AS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}


def predict(
    model: Model,
    images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    top: int = 1,
    batch: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
    min_score: float | None = None,
    show_path: bool = False,
    draw: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Iterator[Row]:
    """Yields `file`, `label` and `score` per readable image; then `label_2`, `score_2`, ... up to `top`.

    An embedding model yields an `embedding`, with None for the label and the score. A detector yields a row per
    object, with its box, or one row of None where it finds nothing. Drawings are written as the rows are taken.
    With `show_path`, a row's `path` is "draft" or "fallback"; a model with no draft has only the fallback.
    """
    if top < 1:
        raise TersaError(f"top must be at least 1, not {top}.")
    if min_score is not None and not 0 <= min_score <= 1:
        raise TersaError(f"min_score must be from 0 to 1, not {min_score}.")
    check_batch_and_threads(batch, threads)
    kind = resolve(model, for_inference=True)
    if top > 1 if kind.gives == "boxes" else min_score is not None:
        raise TersaError("top is for classifiers, and min_score for detectors.")
    paths = [Path(path) for path in ([images] if isinstance(images, str | os.PathLike) else images)]
    listed = [(path, find_images(path)) for path in paths]
    files = [file for _, found in listed for file in found]
    drawings = None if draw is None else _drawings(listed, Path(draw), force)
    with kind.running(batch, device, threads) as runner:
        spec: Any = runner.spec
        labels = spec.labels
        if drawings and labels is None:
            raise TersaError("This model gives embeddings, so it has no answers to draw. See `tersa explain`.")
        stream = Stream(files, spec.preprocess, "Predicting")
        for position, output, drafted in runner.outputs(stream):
            file = files[position]
            image = read_image(file) if drawings else None
            if labels is None:
                rows = [{"label": None, "score": None, "embedding": output.tolist()}]
            elif kind.gives == "boxes":
                lowest = spec.min_score if min_score is None else min_score
                rows = _objects(Found.of(output, spec.preprocess, upright_size(file)[0], lowest), labels, image)
            else:
                rows = [_classes(output, labels, top, image)]
            if drawings and image:
                image.save(content := io.BytesIO(), DRAWN_AS[drawings[position].suffix.lower()], quality=92)
                write_file(drawings[position], content.getvalue())
            path = {"path": "draft" if drafted else "fallback"} if show_path else {}
            yield from ({"file": str(file)} | row | path for row in rows)
    if stream.skipped:
        notice(f"Skipped {len(stream.skipped)} of {len(files)} images.")


def _classes(logits: np.ndarray, labels: Sequence[str], top: int, image: Image.Image | None) -> Row:
    scores, row = np.exp(logits - logits.max()), Row()
    for rank, index in enumerate(np.argsort(-logits, kind="stable")[:top], 1):
        suffix = f"_{rank}" if rank > 1 else ""
        row[f"label{suffix}"], row[f"score{suffix}"] = labels[index], float(scores[index] / scores.sum())
    if image:
        draw_caption(image, row["label"], row["score"], int(logits.argmax()))
    return row


def _objects(found: Found, labels: Sequence[str], image: Image.Image | None) -> list[Row]:
    if image:
        draw_found(image, found, labels)
    rows = [
        {"label": labels[label], "score": float(score), **dict(zip(CORNERS, box.round(2).tolist(), strict=True))}
        for label, score, box in zip(found.labels, found.scores, found.boxes, strict=True)
    ]
    if found.masks:
        rows = [row | {"mask": mask} for row, mask in zip(rows, found.masks, strict=True)]
    return rows or [dict.fromkeys(["label", "score", *CORNERS])]


def _drawings(listed: list[tuple[Path, list[Path]]], folder: Path, force: bool) -> list[Path]:
    """Where each image's drawing goes. All are checked before the first is written."""
    named = [(file, file.relative_to(path if path.is_dir() else path.parent)) for path, own in listed for file in own]
    targets = [folder / (name if name.suffix.lower() in DRAWN_AS else f"{name}.png") for _, name in named]
    originals, owners = {file.resolve() for file, _ in named}, dict[Path, Path]()
    for (file, _), target in zip(named, targets, strict=True):
        if target.resolve() in originals:
            raise TersaError(f"A drawing would replace the image {target}. Draw into a folder outside the images.")
        if owners.setdefault(target, file) != file:
            raise TersaError(
                f"{owners[target]} and {file} would both be drawn to {target}. Pass the folder above both."
            )
        if target.exists() and not force:
            raise TersaError(f"{target} already exists. Draw into another folder, or replace it with --force.")
    check_writable(folder / "drawing")
    return targets
