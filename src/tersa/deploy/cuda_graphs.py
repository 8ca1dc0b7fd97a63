"""A model on a GPU, recorded once for each batch size and then replayed."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor, nn

MOST_GRAPHS = 8  # each holds its own activations; further batch sizes run without one

_launching = threading.Lock()  # a graph has one input and one output, and recording is not safe in two threads


class CudaGraphs:
    """Any number of threads may call it."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.replays = model, dict[int, Callable[[Tensor], Tensor]]()

    def __call__(self, pixels: Tensor) -> Tensor:
        with _launching, torch.inference_mode(False), torch.no_grad():  # its buffers must serve calls in any mode
            if len(pixels) not in self.replays and len(self.replays) < MOST_GRAPHS:
                self.replays[len(pixels)] = recorded(self.model, pixels.clone())
            return self.replays.get(len(pixels), self.model)(pixels)


def recorded(model: nn.Module, inputs: Tensor) -> Callable[[Tensor], Tensor]:
    """Records a model on inputs of this shape, and returns a function that replays it."""

    def replay(pixels: Tensor) -> Tensor:
        with torch.cuda.device(inputs.device):
            finished.wait()  # the last call may be on another thread's stream
            inputs.copy_(pixels)
            graph.replay()
            result = outputs.clone()
            finished.record()
        return result

    with torch.cuda.device(inputs.device):
        # Libraries allocate on their first calls, which must happen before recording, and on a side stream.
        side = torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        finished = torch.cuda.Event()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                model(inputs)
        torch.cuda.current_stream().wait_stream(side)
        # By default torch records on one stream of the first device that it used, and fails any other thread's call.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            outputs = model(inputs)
    return replay
