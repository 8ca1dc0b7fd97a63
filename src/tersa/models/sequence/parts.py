"""Projections and rotary positions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.nn.csat.phi import widened

ROTARY_BASE = 10_000
LARGE_WEIGHT = 100_000


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """PyTorch's default library is 1.6 to 2.2 times slower than oneDNN on AMD processors, for one row or many."""
    plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
    large = weight.numel() >= LARGE_WEIGHT and x.numel() and x.is_cpu and x.dtype == torch.float32
    if plain and large and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return F.linear(x, weight)


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight)


def rotary_embedding(start: int, x: Tensor, width: int) -> Tensor:
    """Returns (N, width / 2) unit numbers for the tokens of x. Float32 angles would be 3° off by a million tokens."""
    positions = torch.arange(start, start + x.shape[1], dtype=torch.float64, device=x.device)
    angles = positions[:, None] * ROTARY_BASE ** (
        torch.arange(0, width, 2, dtype=torch.float64, device=x.device) / -width
    )
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.complex(angles.cos().to(wide), angles.sin().to(wide))


def rotated(x: Tensor, rope: Tensor) -> Tensor:
    """Rotates (B, heads, N, D), with each pair of channels as a complex number."""
    pairs = torch.view_as_complex(widened(x).unflatten(3, (-1, 2)))
    return torch.view_as_real(pairs * rope).flatten(3).to(x.dtype)
