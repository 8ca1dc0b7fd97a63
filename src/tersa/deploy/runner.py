"""An image model that is ready for inference, in any runtime."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from tersa.data.stream import Stream, batched, side_by_side
from tersa.errors import UnreadableImage
from tersa.models.any_spec import AnySpec
from tersa.models.outputs import check_finite, is_finite
from tersa.models.picture import Picture, picture_name
from tersa.models.spec import Route, Run

if TYPE_CHECKING:
    from tersa.data.device_decoder import DeviceDecoder

QUEUED_PER_WORKER = 4  # so that an image which falls back does not hold up the other workers
FEWEST_AT_A_TIME = 8  # pictures that a worker gets, as handing over each would cost a tenth of a fast model's time

Output = tuple[int, np.ndarray, bool]  # a picture's position, the model's output, and whether a draft gave that
Read = tuple[Any, list[str]]  # a resized picture, on the CPU or a GPU, or an `UnreadableImage`; and any warnings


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
    bare: Run | None = None  # what is timed, where `run` has a wrapper of ours that a user would not pay for
    decoder: "DeviceDecoder | None" = None  # which prepares the pixels on the model's own device
    decoders: int = 1  # threads of Pillow's, for each worker

    def outputs(self, stream: Stream) -> Iterator[Output]:
        """For each readable picture."""
        if self.workers > 1:
            return (answer for _, answer in stream.reported(self._side_by_side(stream)))
        named = ((position, picture_name(stream.pictures[position], "an image"), read) for position, read in stream)
        return chain.from_iterable(map(self.on, batched(named, self.batch)))

    def _side_by_side(self, stream: Stream) -> Iterator[tuple[Output | UnreadableImage, list[str]]]:
        """Each worker decodes a few pictures and runs the model on them, so none ever waits for another."""

        def work(positions: list[int]) -> list[tuple[Output | UnreadableImage, list[str]]]:
            read = self.read([stream.pictures[position] for position in positions], stream.decode)
            named = [
                (position, picture_name(stream.pictures[position], "an image"), picture)
                for position, (picture, _) in zip(positions, read, strict=True)
                if not isinstance(picture, UnreadableImage)
            ]
            outputs = chain.from_iterable(map(self.on, batched(named, self.batch)))
            return [(one if isinstance(one, UnreadableImage) else next(outputs), warnings) for one, warnings in read]

        pool, running = ThreadPoolExecutor(self.workers), deque[Future[list[Any]]]()
        try:
            for positions in batched(
                range(len(stream.pictures)), self.batch * math.ceil(FEWEST_AT_A_TIME / self.batch)
            ):
                running.append(pool.submit(work, positions))
                if len(running) > QUEUED_PER_WORKER * self.workers:
                    yield from running.popleft().result()
            for future in running:
                yield from future.result()
        finally:  # the collector may run this in any thread, where a join can deadlock
            pool.shutdown(wait=False, cancel_futures=True)

    def read(self, pictures: Sequence[Picture], in_pillow: Callable[[Picture], Read]) -> list[Read]:
        taken = self.decoder.jpegs(pictures) if self.decoder else {}
        others = [picture for place, picture in enumerate(pictures) if place not in taken]
        results = iter(side_by_side(in_pillow, others, self.decoders))
        return [(taken[place], []) if place in taken else next(results) for place in range(len(pictures))]

    def on(self, group: list[tuple[int, str, Any]]) -> list[Output]:
        """One batch, from each picture's position, name and resized pixels."""
        if self.spec.preprocess.varies and len(group) > 1:  # padding would change their answers
            return [output for one in group for output in self.on([one])]
        positions, names, pictures = zip(*group, strict=True)
        pixels: Any = (
            self.decoder.normalize(pictures) if self.decoder else self.spec.preprocess.normalize(np.stack(pictures))
        )
        outputs, drafted = self.route(pixels) if self.route else (self.run(pixels), np.zeros(len(pixels), bool))
        for name, output in () if is_finite(outputs) else zip(names, outputs, strict=True):
            check_finite(output, f"The model's output for {name}")
        return list(zip(positions, outputs, drafted, strict=True))
