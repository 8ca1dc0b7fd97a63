"""Refuses work that would not fit. Linux grants memory that it lacks, and kills the process once that is used."""

import torch

from tersa.errors import TersaError
from tersa.resources import free_memory


def check_room(needed: float, device: torch.device, what: str, cure: str = "Use fewer tokens.") -> None:
    """Refuses work that needs more bytes than the device has free."""
    if device.type == "cuda":
        free = torch.cuda.get_device_properties(device).total_memory - torch.cuda.memory_allocated(device)
    else:
        free = free_memory()
    if needed > free:
        raise TersaError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB are free. {cure}"
        )
