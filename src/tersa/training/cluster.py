"""The processes of one run: a single one, or all that `accelerate launch` or `torchrun` started."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Literal, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather, gather_object, reduce
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tersa.errors import TersaError
from tersa.models.devices import find_device
from tersa.resources import default_threads

Item = TypeVar("Item")
Precision = Literal["fp32", "bf16", "fp16"]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Cluster:
    def __init__(self, device: str | None = None, threads: int | None = None) -> None:
        use_gpu = torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() != "true"
        self.device = find_device(device or ("cuda" if use_gpu else "cpu"))
        self.size, self.rank = 1, 0
        # Accelerate has one state per process. An `Accelerator` would fix its precision for the caller too.
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            state = PartialState(cpu=self.device.type == "cpu")
            self.size, self.rank, self.device = state.num_processes, state.process_index, state.device
        self.threads = threads or max(default_threads() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)

    @property
    def leads(self) -> bool:
        """Whether this is the one process that prints and writes."""
        return self.rank == 0

    def best_precision(self) -> Precision:
        """Half precision where the hardware has it; emulated, it is slower than float32."""
        if self.device.type == "cuda":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"

    def own_generators(self) -> AbstractContextManager[None]:
        """Seeding inside it leaves the caller's random numbers as they were."""
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [])

    def autocast(self, precision: Precision) -> torch.autocast:
        return torch.autocast(self.device.type, DTYPES[precision], enabled=precision != "fp32")

    def synchronized(self, model: nn.Module) -> nn.Module:
        """The model, with its gradients averaged over the processes."""
        devices = [self.device] if self.device.type == "cuda" else None
        return DistributedDataParallel(model, devices) if self.size > 1 else model

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's part. Together the parts hold each item once, in order."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def total(self, values: Tensor) -> Tensor:
        return reduce(values.to(self.device), "sum") if self.size > 1 else values

    def joined(self, share: list[Item]) -> list[Item]:
        """Every process's items, in the order of `share`."""
        return gather_object(share) if self.size > 1 else share

    def whole_batch(self, share: Tensor) -> Tensor:
        """Every process's rows, for BatchNorm. All processes must then compute the same loss on them."""
        if self.size == 1:
            return share
        parts = list(gather(share.detach()).chunk(self.size))
        # Only this process has the gradient of its own rows, so it is raised to survive the averaging.
        parts[self.rank] = share.detach() + self.size * (share - share.detach())
        return torch.cat(parts)

    def check_same(self, count: int) -> None:
        """Checks that every process has read the same count from the output folder."""
        if self.whole_batch(torch.tensor([count], device=self.device)).unique().numel() > 1:
            raise TersaError("The processes see different files. Save to a folder that all machines share.")

    def wait(self) -> None:
        if self.size > 1:
            # Accelerate's barrier asks for a GPU for each process, even where they all run on the CPU.
            self.total(torch.zeros(1)).item()
