"""Where PyTorch runs, on how many threads, and how arrays get there and back."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tersa.errors import TersaError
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


@dataclass(frozen=True)
class TorchRun:
    """A function of tensors on a device, with arrays in and out."""

    forward: Callable[[Tensor], Tensor]
    device: torch.device
    dtype: torch.dtype | None = None  # of its input, unless that stays as it is

    @torch.no_grad()
    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self.forward(self.placed(pixels)).cpu().numpy()

    def placed(self, pixels: np.ndarray) -> Tensor:
        return torch.from_numpy(pixels).to(self.device, self.dtype)

    def bound_to(self, pixels: Tensor) -> Callable[[], object]:
        return partial(torch.no_grad()(self.forward), pixels)

    def with_input(self, pixels: np.ndarray) -> Callable[[], None]:
        """For the timer. The pixels are copied once. Each call waits for the outputs, and leaves them on the device."""

        def waited_for() -> None:
            run()
            if self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()

        run = self.bound_to(self.placed(pixels))
        return waited_for


def as_run(forward: Callable[[Tensor], Tensor], device: torch.device | str = "cpu") -> TorchRun:
    """Makes a function of tensors take and give arrays."""
    return TorchRun(forward, torch.device(device))


def without_tf32() -> AbstractContextManager[object]:
    """By default, a GPU rounds the inputs of a float32 convolution to ten bits."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """Sets PyTorch's threads, and then puts back the caller's."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or default_threads())
    try:
        yield
    finally:
        torch.set_num_threads(before)
