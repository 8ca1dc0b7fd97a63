"""Finds the model that a folder was made from, and checks that it is still the same."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tersa.adapt.probabilities import in_logits
from tersa.adapt.source import Original
from tersa.adapt.usage import Classes
from tersa.errors import TersaError, UnclearScores, Unsupported
from tersa.jobs.verify.shipped import Shipped
from tersa.kinds import Kind, Model, resolve
from tersa.kinds.origin import origin_of, same_outputs
from tersa.tasks.base import InferenceTask


def find_original(
    shipped: Shipped,
    task: InferenceTask,
    model: "Model | None",
    weights: str | os.PathLike[str] | None,
    classes: Classes | None,
    notes: list[str],
) -> Original:
    """A classifier's gives logits. One that the user does not name must have the very same weights."""
    spec, origin = shipped.manifest.spec, shipped.manifest.original
    if model is None and weights is None and shipped.holds_original:
        return resolve(shipped.folder).source()
    if origin and origin.weights and weights is None and model is None:
        raise TersaError(f"The original had the weights {origin.weights}. Name that file with --weights.")
    if origin and origin.classes:
        classes = classes or spec.labels
    resolved = partial(
        resolve,
        _recorded(shipped) if model is None else model,
        task.spec.preprocess,
        weights=weights,
        classes=classes,
        image_size=origin.image_size if origin else None,
        output_name=origin.output_name if origin else None,
        task=task.name,
    )
    try:
        kind, original = _opened(resolved, "probabilities" if spec.activation else origin.scores if origin else None)
    except TersaError as error:
        raise TersaError(f"{error} Name the original of {shipped.folder} with --original.") from error
    if task.decides and original.spec.activation:
        if not spec.activation and task.classes is None:
            raise TersaError(f"{shipped.folder} took this model's probabilities for logits. Run `speedup` again.")
        original = in_logits(original)
    original = original.stated(preprocess=task.spec.preprocess)
    if original.spec.output_shape != spec.output_shape:
        raise TersaError(f"{kind.name} has other outputs than {shipped.folder}. Name its original with --original.")
    if origin is None:
        notes.append(f"This folder is too old to describe its original, so {kind.name} is assumed to be it.")
        return original
    found = origin_of(kind, original)
    if not same_outputs(origin.probe, found.probe) or (model is None and found.sha256 != origin.sha256):
        flags = "--original and --classes" if origin.classes else "--original"
        state = "has changed since" if model is None else f"is not the model, {origin.name}, from which"
        raise TersaError(f"{kind.name} {state} {shipped.folder} was made. Name the model as it was then with {flags}.")
    return original


def _recorded(shipped: Shipped) -> str | Path:
    origin = shipped.manifest.original
    if origin and origin.place == "hub":
        return origin.name
    if origin and origin.place != "memory":
        is_there = Path.is_dir if origin.place == "folder" else Path.is_file
        for path in shipped.original_folder, shipped.folder.resolve().parent / origin.name, Path(origin.name):
            if path and is_there(path) and not path.samefile(shipped.folder):
                return path
    cause = "does not say where that is"
    if origin:
        cause = f"no {origin.place} {origin.name} was found"
        cause = "was made from a module in Python" if origin.place == "memory" else cause
    raise TersaError(f"{shipped.folder} does not hold its original, and {cause}. Name it with --original.")


def _opened(resolved: Callable[..., Kind], scores: str | None) -> tuple[Kind, Original]:
    try:
        return (kind := resolved(scores=scores)), _described(kind)
    except UnclearScores:  # the images that made the folder showed that they are logits
        return (kind := resolved(scores="logits")), _described(kind)


def _described(kind: Kind) -> Original:
    try:
        return kind.source()
    except Unsupported:
        return kind.original()
