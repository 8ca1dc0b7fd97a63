"""A stage that is recorded as a CUDA graph for each of a few batch sizes, and then replayed."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from tersa.models.cascade import Stage
from tersa.models.devices import without_tf32

SIZES_PER_DOUBLING = 8  # so padding is under an eighth of a batch
WARM_UPS = 2

_launching = threading.Lock()  # a graph has one input and one output, and recording is not safe in two threads


def bucket(count: int) -> int:
    """The size that a batch is padded to. It is never one, for which the compiler would make other code."""
    step = 1 << max(count.bit_length() - SIZES_PER_DOUBLING.bit_length(), 0)
    return max(count + -count % step, 2)


class Recorder:
    """Turns functions that launch kernels into replays of those. On a CPU, it leaves them as they are.

    Its graphs share their memory, so one must end before the next starts, and none may keep a tensor that it made.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def __call__(self, run: Callable[[], object]) -> Callable[[], object]:
        if self.pool is None:
            return run
        with torch.cuda.device(self.device):
            for _ in range(WARM_UPS):  # libraries compile, tune and allocate on their first calls
                run()
            graph, stream = torch.cuda.CUDAGraph(), _recording_stream(self.device)
            # By default, recording fails any other thread's call.
            with (
                _own_workspace(),
                _uncollected(),
                torch.cuda.graph(graph, self.pool, stream, capture_error_mode="thread_local"),
            ):
                run()
        return _Replay(graph, run)


class _Replay:
    def __init__(self, graph: torch.cuda.CUDAGraph, run: Callable[[], object]) -> None:
        self.graph, self.run = graph, run  # which holds the tensors that the graph points to

    def __call__(self) -> None:
        self.graph.replay()


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """Memory is reused only within a stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _own_workspace() -> Iterator[None]:
    """Puts cuBLAS's workspace in the graph's own memory, or the end of another graph frees it (pytorch #193402)."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _uncollected() -> Iterator[None]:
    """To destroy an old graph would spoil the one that is being recorded."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Bucketed:
    """A stage for any batch size, from any thread. It holds the memory of its largest batch, and no more."""

    def __init__(self, stage: Stage, dtype: torch.dtype, device: torch.device) -> None:
        self.stage, self.dtype, self.device = stage, dtype, device
        self.finished = torch.cuda.Event() if device.type == "cuda" else None
        self.inputs, self.outputs = torch.empty(0), list[Tensor]()
        self.replays = dict[int, Callable[[], object]]()

    def __call__(self, pixels: Tensor) -> tuple[Tensor, ...]:
        with _launching, self._in_turn():
            if max(count := len(pixels), 1) > len(self.inputs):
                self._grow(pixels)
            replay = self._replay(min(bucket(count), len(self.inputs)))
            self.inputs[:count].copy_(pixels.detach())
            replay()
            return tuple(output[:count].clone() for output in self.outputs)

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        """The last call may still be running, on another thread's stream."""
        if self.finished is None:
            yield
            return
        with torch.cuda.device(self.device):
            self.finished.wait()
            yield
            self.finished.record()

    @torch.inference_mode(False)  # the buffers must serve calls in any mode
    def _grow(self, pixels: Tensor) -> None:
        """It starts again with the largest graph, in whose memory the smaller ones fit."""
        if self.finished is not None:
            self.finished.synchronize()
        self.inputs, self.replays, self.record = torch.empty(0), {}, Recorder(self.device)
        capacity = 1 << max(len(pixels) - 1, 0).bit_length()
        inputs = torch.zeros(capacity, *pixels.shape[1:], dtype=self.dtype, device=self.device)
        with inferring(inputs):
            self.outputs = [torch.empty_like(output) for output in self.stage(inputs)]
        self.inputs = inputs
        self._replay(capacity)

    def _replay(self, size: int) -> Callable[[], object]:
        if size not in self.replays:
            self.replays[size] = self.record(partial(_fill, self.stage, self.inputs, self.outputs, size))
        return self.replays[size]


def _fill(stage: Stage, inputs: Tensor, outputs: list[Tensor], size: int) -> None:
    with inferring(inputs):
        # The compiler would make other code for each size of the tensor behind a view.
        for output, result in zip(outputs, stage(inputs[:size].detach()), strict=True):
            output[:size].copy_(result)


@contextmanager
def inferring(pixels: Tensor) -> Iterator[None]:
    """The same modes, whatever the caller's. Others would change the outputs, or have the code compiled again."""
    without_autocast = torch.autocast(pixels.device.type, enabled=False)
    with torch.inference_mode(False), torch.no_grad(), without_autocast, without_tf32():
        yield
