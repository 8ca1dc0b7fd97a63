"""`tersa.bench`: models, or layers, side by side."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tersa.data.images import find_images
from tersa.data.stream import Stream, batched
from tersa.deploy.devices import find_device
from tersa.deploy.folder import is_saved
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.jobs.bench_layers import bench_layers, layers_by_name
from tersa.kinds import Kind, Model, resolve
from tersa.kinds.footprint import noise, resident_mb
from tersa.measure.machine import describe_machine
from tersa.measure.operations import count_gmacs, count_parameters
from tersa.measure.timer import Sweep, time_interleaved
from tersa.models.outputs import check_finite
from tersa.options import check_batch_and_threads, refuse_options
from tersa.progress import notice
from tersa.resources import default_threads

TIMED_IMAGES = 128


def bench(
    models: Sequence[Model],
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
    """Latency, memory, operations and parameters of models, or of layers. Each speed-up is over the first."""
    if isinstance(models, str) or not models or rounds < 1:
        raise TersaError("bench needs a list of at least one model, and at least one round.")
    check_batch_and_threads(batch, threads)
    known, threads = layers_by_name(), threads or default_threads()
    layers = [model for model in models if isinstance(model, str) and model in known and not _is_folder(model)]
    sizes = {"lengths": lengths, "width": width, "heads": heads, "measurements": measurements}
    given: dict[str, Any] = {name: value for name, value in sizes.items() if value is not None}
    if len(layers) < len(models) and (given or layers):
        raise TersaError(f"Give only models, or only layers. {', '.join(sizes)} are for the layers in `tersa list`.")
    kinds = [] if layers else [resolve(model, for_inference=True, only_timed=True) for model in models]
    of_text = any(kind.takes == "text" for kind in kinds)
    if layers:
        refuse_options("it is for image models", images=images)
    if of_text:
        from tersa.jobs.text.bench import bench_text  # transformers takes seconds to import

        options = context, kv_budget, phi, prefill, keep_rate, images, output, force
        return bench_text(models, batch, rounds, find_device(device), threads, *options)
    refuse_options("it is for language models", context=context, kv_budget=kv_budget, prefill=prefill, output=output)
    refuse_options("it is for vision-language models", keep_rate=keep_rate)
    if layers:
        return bench_layers(layers, batch, rounds, find_device(device), threads, phi=phi, **given)
    refuse_options("it is for language models and the layer csat", phi=phi)
    files = [] if images is None else find_images(Path(images))
    files = [files[index] for index in np.random.default_rng(0).permutation(len(files))[:TIMED_IMAGES]]
    with tempfile.TemporaryDirectory() as scratch:
        deployed = [kind.for_timing(Path(scratch, str(number))) for number, kind in enumerate(kinds)]
        return _bench_models(kinds, deployed, files, batch, rounds, device, threads)


def _is_folder(model: str) -> bool:
    """Of a model, which comes before a layer of the same name."""
    return is_saved(Path(model)) or Path(model, "config.json").exists()


def _bench_models(
    kinds: list[Kind], deployed: list[Kind], files: list[Path], batch: int, rounds: int, device: str, threads: int
) -> dict[str, Any]:
    with ExitStack() as stack:
        runners = [stack.enter_context(kind.running(batch, device, threads)) for kind in deployed]
        for kind, runner in zip(kinds, runners, strict=True):
            check_finite(runner.run(noise(runner)), f"The output of {kind.name}")
        # Image sizes may differ, so each model brings its own input.
        runs = {str(index): _timed(runner, files) for index, runner in enumerate(runners)}
        timings = time_interleaved(runs, rounds)
    rows = []
    for key, asked, kind, runner in zip(runs, kinds, deployed, runners, strict=True):
        named, milliseconds = kind.given.named, timings.milliseconds(key)
        rows.append(
            {
                "model": str(asked.given.model) if named else asked.name,
                "runtime": runner.runtime + (", on noise" if runner.spec.cascade and not files else ""),
                "milliseconds": asdict(milliseconds),
                "images_per_second": 1000 * batch / milliseconds.value,
                "speedup": asdict(timings.speedup(key, over="0")),
                "gmacs": runner.gmacs() if runner.gmacs else count_gmacs(runner.spec),
                "parameters": count_parameters(runner.spec),
                "memory_mb": _memory_mb(str(kind.given.model), batch, device, threads) if named else None,
            }
        )
    return {
        "batch": batch,
        "rounds": timings.rounds,
        "machine": describe_machine(find_device(device), threads),
        "models": rows,
    }


def _timed(runner: Runner, files: list[Path]) -> Callable[[], object]:
    """Only a cascade's time depends on the image."""
    run = runner.bare or runner.run
    if runner.spec.cascade and files:
        pictures = [picture for _, picture in Stream(files, runner.spec.preprocess)]
        pictures += [pictures[index % len(pictures)] for index in range(-len(pictures) % runner.batch)]
        normalize = runner.spec.preprocess.normalize
        return Sweep(run, [normalize(np.stack(group)) for group in batched(pictures, runner.batch)])
    if runner.spec.cascade:
        notice("A cascade is timed on noise, which no draft answers. For its mean time, pass --images.", always=True)
    return partial(run, noise(runner))


def _memory_mb(model: str, batch: int, device: str, threads: int) -> float:
    if (memory := resident_mb(model, batch, device, threads)) is None:
        raise TersaError(f"Could not measure the memory of {model} in a second process. Try a smaller --batch.")
    return memory
