"""An image model that is ready for inference, in any runtime."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain

import numpy as np

from tersa.data.stream import Stream, batched
from tersa.models.any_spec import AnySpec
from tersa.models.outputs import check_finite
from tersa.models.picture import picture_name
from tersa.models.spec import Route, Run

QUEUED_PER_WORKER = 4  # so that an image which falls back does not hold up the other workers


@dataclass(frozen=True)
class Runner:
    spec: AnySpec
    run: Run
    runtime: str
    batch: int
    route: Route | None = None
    notes: tuple[str, ...] = ()  # what was assumed about the model
    gmacs: Callable[[], float | None] | None = None  # counts its operations, where the spec cannot tell
    workers: int = 1  # batches that run side by side
    with_workers: "Callable[[int], Runner] | None" = None  # the same model, with its threads shared among so many
    bare: Run | None = None  # what is timed, where `run` has a wrapper of ours that a user would not pay for

    def outputs(self, stream: Stream) -> Iterator[tuple[int, np.ndarray, bool]]:
        """Yields each readable picture's position, its output, and whether a draft gave that."""
        named = ((position, picture_name(stream.pictures[position], "an image"), read) for position, read in stream)
        if self.workers == 1:
            yield from chain.from_iterable(map(self.on, batched(named, self.batch)))
            return
        pool = ThreadPoolExecutor(self.workers)
        try:
            running: deque[Future[list[tuple[int, np.ndarray, bool]]]] = deque()
            for group in batched(named, self.batch):
                running.append(pool.submit(self.on, group))
                if len(running) > QUEUED_PER_WORKER * self.workers:
                    yield from running.popleft().result()
            for future in running:
                yield from future.result()
        finally:  # the collector may run this in any thread, where a join can deadlock
            pool.shutdown(wait=False, cancel_futures=True)

    def on(self, group: list[tuple[int, str, np.ndarray]]) -> list[tuple[int, np.ndarray, bool]]:
        """One batch, from each picture's position, name and resized pixels."""
        positions, names, pictures = zip(*group, strict=True)
        pixels = self.spec.preprocess.normalize(np.stack(pictures))
        outputs, drafted = self.route(pixels) if self.route else (self.run(pixels), np.zeros(len(pixels), bool))
        for name, output in zip(names, outputs, strict=True):
            check_finite(output, f"The model's output for {name}")
        return list(zip(positions, outputs, drafted, strict=True))
