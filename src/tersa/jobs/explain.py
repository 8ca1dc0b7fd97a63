"""`tersa.explain`: what a model made of one image, drawn on it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from tersa.data.boxes.found import Found
from tersa.data.classes import ClassNames
from tersa.errors import TersaError
from tersa.kinds import Kind, Model, resolve, takes_model_options
from tersa.measure import saliency
from tersa.models.bit_depth import read_pixel_range
from tersa.models.devices import torch_threads
from tersa.models.outputs import check_finite
from tersa.models.picture import in_three_colours, read_image
from tersa.options import check_batch_and_threads, refuse_options
from tersa.progress import takes_progress
from tersa.report.drawing import draw_found, drawable
from tersa.report.explain import render
from tersa.report.frame import check_picture_path, save_picture
from tersa.tasks import introduced
from tersa.tasks.base import InferenceTask

LARGEST_PHOTO = 800


@takes_progress
@takes_model_options
def explain(
    model: Model,
    image: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    label: str | None = None,
    pixel_range: str | float | Sequence[float] | None = None,
    threads: int | None = None,
    force: bool = False,
    **described: Any,
) -> dict[str, Any]:
    """Saves the picture. Returns its `file` and `panels`, the `label` explained, that label's `score`, and `notes`."""
    check_batch_and_threads(None, threads)
    target = Path(output)
    _check_paths(Path(image), target, force)
    kind = resolve(model, **described)
    kind.examples, task = [image], kind.given.task
    levels = read_pixel_range(pixel_range)
    if kind.takes == "text":
        refuse_options("it is for images", label=label, task=task, pixel_range=pixel_range, **kind.given.changes)
        return _of_text(kind, Path(image), target, threads)
    with torch_threads(threads):
        opened = kind.explained()
        meaning, notes = introduced(opened.spec, task, kind.notes()), list(kind.notes())
        opened.labels = meaning.labels if meaning.has_names else None
        preprocess = opened.preprocess.with_range(levels)
        index = None if label is None else ClassNames(opened.labels or ()).index(label)
        if label is not None and index is None:
            some = f" Its first are: {', '.join(opened.labels[:5])}." if opened.labels else ""
            raise TersaError(f"The model has no one class named {label!r}.{some}")
        seen, picture, tokens = kind.saliency(opened, preprocess.read(image, notes.append), index)
    check_finite(seen.output)
    if opened.spec.detects:
        first, picture, score = _objects(opened, read_image(image, None, preprocess.pixel_range), seen)
    else:
        first = picture = in_three_colours(picture)
        score = _score(meaning, seen)
        tokens |= {title: (in_three_colours(own), None) for title, own in meaning.panels(seen.output).items()}
    name = opened.labels[seen.label] if opened.labels and seen.label is not None else None
    maps = ({} if seen.grad_cam is None else {"Grad-CAM": seen.grad_cam}) | seen.attention
    panels = {"Input": (first, None)} | {title: (picture, heat) for title, heat in maps.items()} | tokens
    shown, font = drawable((name or "")[:80], f"Class {seen.label}")
    save_picture(render(f"{shown}: {score:.2f}" if name else "", panels, font), target)
    if name and shown != name[:80]:
        notes.append("No font on this machine has the label's letters, so the picture shows its number.")
    if not isinstance(opened, nn.Module):
        notes.append("The model runs as it is, so the map shows what blanking each square does, and not Grad-CAM.")
    elif seen.grad_cam is None:
        lacks = "The model finds nothing of that class" if name else "The model gives embeddings, not classes"
        notes.append(f"{lacks}, so there is no Grad-CAM.")
    return {"file": str(target), "label": name, "score": score, "panels": list(panels), "notes": notes}


def _check_paths(image: Path, target: Path, force: bool) -> None:
    if not image.is_file():
        raise TersaError(f"{image} is not a file. Pass one image or, for a language model, one text file.")
    if target.exists() and target.samefile(image):
        raise TersaError(f"{target} is the image itself. Choose another name.")
    check_picture_path(target, force)


def _of_text(kind: Kind, file: Path, target: Path, threads: int | None) -> dict[str, Any]:
    from tersa.text.explain import text_panels  # transformers takes seconds to import

    with torch_threads(threads):
        panels = text_panels(kind, file)
    save_picture(render("", panels), target)
    return {"file": str(target), "label": None, "score": None, "panels": list(panels), "notes": []}


def _score(task: InferenceTask, seen: saliency.Saliency) -> float | None:
    return None if seen.label is None else float(task.scores(seen.output)[seen.label])


def _objects(model: Any, photo: Image.Image, seen: saliency.Saliency) -> tuple[np.ndarray, np.ndarray, float | None]:
    """A detector's first panel, the picture under its maps, which is not stretched, and the label's score."""
    photo.thumbnail((LARGEST_PHOTO, LARGEST_PHOTO))
    drawn, every = photo.copy(), Found.of(seen.output, model.preprocess, photo.size)
    draw_found(drawn, Found.of(seen.output, model.preprocess, photo.size, model.spec.min_score), model.labels or ())
    return np.asarray(drawn), np.asarray(photo), float(every.scores[every.labels == seen.label].max(initial=0))
