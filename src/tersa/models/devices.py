"""Where PyTorch runs, on how many threads, and how arrays get there and back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from tersa.errors import TersaError
from tersa.models.spec import Run
from tersa.resources import default_threads


def find_device(name: str) -> torch.device:
    """Reads --device, and refuses one that is not here."""
    kind, _, number = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (number or "0").isdecimal()):
        raise TersaError(f"The device {name!r} is not supported. Choose cpu, cuda or cuda:N.")
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise TersaError(
            f"PyTorch sees {torch.cuda.device_count()} CUDA devices, so there is no {name}. Use --device cpu."
        )
    return torch.device(name)


def as_run(forward: Callable[[Tensor], Tensor], device: torch.device | str = "cpu") -> Run:
    """Arrays in and out. Copying the result back also waits for a GPU, which the timer relies on."""

    def run(pixels: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return forward(torch.from_numpy(pixels).to(device)).cpu().numpy()

    return run


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """Sets PyTorch's threads, and then puts back the caller's."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or default_threads())
    try:
        yield
    finally:
        torch.set_num_threads(before)
