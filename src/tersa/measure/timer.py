"""The one timer. The runs are interleaved, so that a busy moment falls on all of them."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from time import perf_counter
from typing import Protocol, runtime_checkable

import numpy as np

from tersa.measure.intervals import Estimate, median_estimate
from tersa.models.spec import Run
from tersa.progress import track

SAMPLE_SECONDS = 0.12  # several short calls make one sample, so that the cold first one is not the median
FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Timings:
    """Seconds per call, by name and round."""

    seconds: dict[str, np.ndarray]

    def milliseconds(self, name: str) -> Estimate:
        return median_estimate(1000 * self.seconds[name])

    def speedup(self, name: str, over: str) -> Estimate:
        """The median of the ratios within each round."""
        return median_estimate(self.seconds[over] / self.seconds[name])

    @property
    def rounds(self) -> int:
        return len(next(iter(self.seconds.values())))


class Sweep:
    """A model on some batches. One sample runs them all, and counts as their mean, as time may depend on the image."""

    def __init__(self, run: Run, batches: Sequence[np.ndarray]) -> None:
        self.run, self.batches = run, batches

    @cached_property
    def _calls(self) -> list[Callable[[], object]]:
        run = self.run
        return [run.with_input(x) if isinstance(run, OnDevice) else partial(run, x) for x in self.batches]

    def __call__(self) -> None:
        for call in self._calls:
            call()


@runtime_checkable
class OnDevice(Protocol):
    """A model that may be on a GPU, where copying a batch could take longer than running it."""

    def with_input(self, pixels: np.ndarray) -> Callable[[], object]:
        """Copies the pixels there once. Each call waits for the outputs, and leaves them there."""


def time_interleaved(
    runs: Mapping[str, Callable[[], object]],
    rounds: int = 20,
    time_limit: float = 60.0,
    *,
    warm_ups: int = 2,  # ONNX Runtime plans its memory on a first call and allocates it on the second
    prepare: Callable[[str], object] = lambda _: None,
) -> Timings:
    """Times each call after a warm-up, for `rounds` rounds or until the time limit. `prepare` precedes it, untimed."""
    names = list(runs)
    for name in warm_ups * names:
        prepare(name)
        runs[name]()
    seconds: dict[str, list[float]] = {name: [] for name in names}
    deadline = perf_counter() + time_limit
    for number in track(range(rounds), "Timing"):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            seconds[name].append(_sample(runs[name], partial(prepare, name)))
        if number + 1 >= FEWEST_ROUNDS and perf_counter() > deadline:
            break
    return Timings({name: np.array(values) for name, values in seconds.items()})


def on_input(runs: Mapping[str, Run], pixels: np.ndarray) -> dict[str, Callable[[], object]]:
    """Binds each model to these pixels, ready to be timed."""
    return {name: Sweep(run, [pixels]) for name, run in runs.items()}


def _sample(run: Callable[[], object], prepare: Callable[[], object]) -> float:
    calls: list[float] = []
    while sum(calls) < SAMPLE_SECONDS and len(calls) < 9:
        prepare()
        start = perf_counter()
        run()
        calls.append(perf_counter() - start)
    return statistics.median(calls) / (len(run.batches) if isinstance(run, Sweep) else 1)
