"""For the steps that half precision would spoil: distances and long sums tie, or lose their order."""

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """Converts to float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def full_precision(like: Tensor) -> torch.autocast:
    """Turns autocast off on this tensor's device."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)
