"""`tersa.explain`: what a model made of one image, drawn on it."""

import copy
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from tersa.adapt.importer import ModelLike, import_vit
from tersa.adapt.source import Source
from tersa.data.boxes.found import Found
from tersa.data.classes import ClassNames
from tersa.data.images import read_image
from tersa.deploy.atomic import write_file
from tersa.deploy.devices import torch_threads
from tersa.deploy.folder import is_saved
from tersa.deploy.loading import load
from tersa.deploy.session import default_threads
from tersa.errors import TersaError
from tersa.jobs.kinds import reads_text
from tersa.jobs.options import check_batch_and_threads, refuse_options
from tersa.jobs.sources import open_model
from tersa.measure import saliency
from tersa.measure.coefficients import recorded_coefficients
from tersa.models.build import AnyModel
from tersa.models.cascade import Cascade
from tersa.models.networks.base import Network
from tersa.models.vit import ViT
from tersa.report.drawing import draw_found
from tersa.report.explain import Panel, coefficient_panels, render
from tersa.report.picture_file import check_picture_path, picture_bytes
from tersa.report.pictures import token_groups, token_picture

MOST_TOKEN_PANELS = 3
LARGEST_PHOTO = 800


def explain(
    model: ModelLike,
    image: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    label: str | None = None,
    threads: int | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Saves the picture. Returns its `file` and `panels`, the `label` explained, that label's `score`, and `notes`."""
    check_batch_and_threads(None, threads)
    _check_paths(Path(image), target := Path(output), force)
    if reads_text(model):
        refuse_options("it is for images", label=label)
        return _of_text(model, Path(image), target, threads or default_threads())
    photo = read_image(Path(image))
    with torch_threads(threads or default_threads()):
        opened = _opened(model)
        index = None if label is None else ClassNames(opened.labels or ()).index(label)
        if label is not None and index is None:
            some = f" Its first are: {', '.join(opened.labels[:5])}." if opened.labels else ""
            raise TersaError(f"The model has no one class named {label!r}.{some}")
        picture = opened.preprocess.fit(photo)
        pixels, tokens = opened.preprocess.normalize(picture[None]), dict[str, Panel]()
        if isinstance(opened, ViT):
            arch, groups = opened.spec.architecture, token_groups(opened, pixels)
            seen = saliency.of_vit(opened, torch.from_numpy(pixels), index, groups)
            picture = picture[: arch.grid[0] * arch.patch_size[0], : arch.grid[1] * arch.patch_size[1]]
            for place in np.linspace(len(groups) - 1, 0, min(len(groups), MOST_TOKEN_PANELS), dtype=int)[::-1]:
                block = list(groups)[place]
                title = f"After block {block}: {opened.spec.reduction.schedule[block - 1]} of {arch.patches} tokens"
                tokens[title] = token_picture(picture, groups[block][0], arch), None
        else:
            with recorded_coefficients(opened) as found:
                seen = saliency.of_network(opened, torch.from_numpy(pixels), index)
            if found:
                in_use = (found[max(found)] != 0).sum((0, 2)).reshape(picture.shape[:2])
                tokens = {"Atoms in use, last layer": (picture, in_use)} | coefficient_panels(found)
    first, picture, score = _answer(opened, photo, picture, seen)
    name = opened.labels[seen.label] if opened.labels and seen.label is not None else None
    maps = ({} if seen.grad_cam is None else {"Grad-CAM": seen.grad_cam}) | seen.attention
    panels = {"Input": (first, None)} | {title: (picture, heat) for title, heat in maps.items()} | tokens
    write_file(target, picture_bytes(render(f"{name[:80]}: {score:.2f}" if name else "", panels), target))
    lacks = "The model finds nothing of that class" if name else "The model gives embeddings, not classes"
    notes = [f"{lacks}, so there is no Grad-CAM."] if seen.grad_cam is None else []
    return {"file": str(target), "label": name, "score": score, "panels": list(panels), "notes": notes}


def _check_paths(image: Path, target: Path, force: bool) -> None:
    if not image.is_file():
        raise TersaError(f"{image} is not a file. Pass one image or, for a language model, one text file.")
    if target.exists() and target.samefile(image):
        raise TersaError(f"{target} is the image itself. Choose another name.")
    check_picture_path(target, force)


def _of_text(model: ModelLike, file: Path, target: Path, threads: int) -> dict[str, Any]:
    from tersa.jobs.text.explain import text_panels  # transformers takes seconds to import

    with torch_threads(threads):
        panels = text_panels(model, file)
    write_file(target, picture_bytes(render("", panels), target))
    return {"file": str(target), "label": None, "score": None, "panels": list(panels), "notes": []}


def _opened(model: ModelLike) -> AnyModel:
    """A saved ViT keeps its reduction, but not its draft. It is in float32, as int8 has no gradients."""
    if isinstance(model, str | os.PathLike) and is_saved(Path(model)):
        model = load(model, runtime="torch")
    model = model.fallback if isinstance(model, Cascade) else model
    opened = model if isinstance(model, ViT) else open_model(model)
    return import_vit(opened) if isinstance(opened, Source) else copy.deepcopy(opened).to("cpu", torch.float32).eval()


def _answer(
    model: AnyModel, photo: Image.Image, picture: np.ndarray, seen: saliency.Saliency
) -> tuple[np.ndarray, np.ndarray, float | None]:
    """The first panel, the picture under the maps, and the label's score. A detector's is not stretched."""
    if not (isinstance(model, Network) and model.spec.detects):
        scores = torch.from_numpy(seen.output).softmax(0)
        return picture, picture, None if seen.label is None else float(scores[seen.label])
    photo.thumbnail((LARGEST_PHOTO, LARGEST_PHOTO))
    drawn, every = photo.copy(), Found.of(seen.output, model.preprocess, photo.size)
    draw_found(drawn, Found.of(seen.output, model.preprocess, photo.size, model.spec.min_score), model.labels or ())
    return np.asarray(drawn), np.asarray(photo), float(every.scores[every.labels == seen.label].max(initial=0))
