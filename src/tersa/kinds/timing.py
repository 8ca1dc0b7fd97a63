"""Image models of any kind, timed side by side as they would be deployed."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from tersa.data.stream import Stream, batched
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.kinds import Kind
from tersa.kinds.footprint import noise, resident_mb
from tersa.measure.machine import describe_machine
from tersa.measure.operations import count_gmacs, count_parameters
from tersa.measure.timer import Sweep, time_interleaved
from tersa.models.devices import find_device
from tersa.models.outputs import check_finite
from tersa.progress import notice


def time_kinds(
    kinds: list[Kind], files: list[Path], batch: int, rounds: int, device: str, threads: int
) -> dict[str, Any]:
    """Latency, memory, operations and parameters. A cascade is timed on these files."""
    with tempfile.TemporaryDirectory() as scratch:
        deployed = [kind.for_timing(Path(scratch, str(number))) for number, kind in enumerate(kinds)]
        return _bench_models(kinds, deployed, files, batch, rounds, device, threads)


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
    return Sweep(run, [noise(runner)])


def _memory_mb(model: str, batch: int, device: str, threads: int) -> float:
    if (memory := resident_mb(model, batch, device, threads)) is None:
        raise TersaError(f"Could not measure the memory of {model} in a second process. Try a smaller --batch.")
    return memory
