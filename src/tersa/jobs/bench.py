"""`tersa.bench`: models side by side."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

from tersa.deploy.modules import find_device
from tersa.deploy.session import default_threads
from tersa.errors import TersaError
from tersa.jobs.footprint import noise
from tersa.jobs.runners import Model, open_runner
from tersa.measure.machine import describe_machine
from tersa.measure.operations import count_gmacs, count_parameters
from tersa.measure.timer import race


def bench(
    models: Sequence[Model], *, batch: int = 1, rounds: int = 20, device: str = "cpu", threads: int | None = None
) -> dict[str, Any]:
    """Latency, memory, operations and parameters. Each speed-up is over the first model."""
    if isinstance(models, str) or not models or rounds < 1:
        raise TersaError("bench needs a list of at least one model, and at least one round.")
    with ExitStack() as stack:
        runners = [stack.enter_context(open_runner(model, batch, device, threads)) for model in models]
        # Image sizes may differ, so each model brings its own input.
        runs = {str(index): partial(runner.run, noise(runner)) for index, runner in enumerate(runners)}
        timings = race(runs, rounds)
    threads, rows = threads or default_threads(), []
    for key, model, runner in zip(runs, models, runners, strict=True):
        named = isinstance(model, str | os.PathLike)
        milliseconds = timings.milliseconds(key)
        rows.append(
            {
                "model": str(model) if named else type(model).__name__,
                "runtime": runner.runtime,
                "milliseconds": asdict(milliseconds),
                "images_per_second": 1000 * batch / milliseconds.value,
                "speedup": asdict(timings.speedup(key, over="0")),
                "gmacs": count_gmacs(runner.spec),
                "parameters": count_parameters(runner.spec),
                "memory_mb": _memory_mb(str(model), batch, device, threads) if named else None,
            }
        )
    return {
        "batch": batch,
        "rounds": timings.rounds,
        "machine": describe_machine(find_device(device), threads),
        "models": rows,
    }


def _memory_mb(model: str, batch: int, device: str, threads: int) -> float:
    command = [sys.executable, "-P", "-m", "tersa.jobs.footprint", model, str(batch), device, str(threads)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise TersaError(f"Could not measure the memory of {model} in a second process. Try a smaller --batch.")
    return int(done.stdout) / 1e6
