"""`tersa.bench`: models, or layers, side by side."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tersa.data.images import find_images
from tersa.deploy.folder import is_saved
from tersa.errors import TersaError
from tersa.kinds import Model, resolve
from tersa.kinds.timing import time_kinds
from tersa.measure.layers import Layer, bench_layers, layers_by_name
from tersa.models.devices import find_device
from tersa.options import check_batch_and_threads, refuse_options
from tersa.progress import takes_progress
from tersa.resources import default_threads

TIMED_IMAGES = 128


@takes_progress
def bench(
    models: Sequence["Model | Layer"],
    *,
    batch: int = 1,
    rounds: int = 20,
    device: str = "cpu",
    threads: int | None = None,
    images: str | os.PathLike[str] | None = None,
    lengths: str | Sequence[int | str] | None = None,
    width: int | None = None,
    heads: int | None = None,
    measurements: int | None = None,
    phi: str | None = None,
    context: str | int | Sequence[int | str] | None = None,
    kv_budget: int | None = None,
    prefill: str | None = None,
    keep_rate: float | None = None,
    output: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Latency, memory, operations and parameters of models, or of layers. Each speed-up is over the first.

    Beside a layer's name, or with `lengths`, a module counts as a layer, and so does a class of (dim, num_heads).
    """
    if isinstance(models, str) or not models or rounds < 1:
        raise TersaError("bench needs a list of at least one model, and at least one round.")
    check_batch_and_threads(batch, threads)
    known, threads = layers_by_name(), threads or default_threads()
    named = [model for model in models if isinstance(model, str) and model in known and not _is_folder(model)]
    sizes = {"lengths": lengths, "width": width, "heads": heads, "measurements": measurements}
    given: dict[str, Any] = {name: value for name, value in sizes.items() if value is not None}
    layers: list[Any] = [model for model in models if model in named or callable(model)] if named or given else []
    if len(layers) < len(models) and (given or layers):
        raise TersaError(f"Give only models, or only layers. {', '.join(sizes)} are for the layers in `tersa list`.")
    whole: list[Any] = [] if layers else list(models)
    kinds = [resolve(model, for_inference=True, only_timed=True) for model in whole]
    of_text = any(kind.takes == "text" for kind in kinds)
    if layers:
        refuse_options("it is for image models", images=images)
    if of_text:
        from tersa.text.bench import bench_text  # transformers takes seconds to import

        options = context, kv_budget, phi, prefill, keep_rate, images, output, force
        return bench_text(whole, batch, rounds, find_device(device), threads, *options)
    refuse_options("it is for language models", context=context, kv_budget=kv_budget, prefill=prefill, output=output)
    refuse_options("it is for vision-language models", keep_rate=keep_rate)
    if layers:
        return bench_layers(layers, batch, rounds, find_device(device), threads, phi=phi, **given)
    refuse_options("it is for language models and the layer csat", phi=phi)
    files = [] if images is None else find_images(Path(images))
    files = [files[index] for index in np.random.default_rng(0).permutation(len(files))[:TIMED_IMAGES]]
    return time_kinds(kinds, files, batch, rounds, device, threads)


def _is_folder(model: str) -> bool:
    """Of a model, which comes before a layer of the same name."""
    return is_saved(Path(model)) or Path(model, "config.json").exists()
