"""Between feature maps (B, C, H, W), windows, and the (B, heads, N, C / heads) that attention takes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.errors import TersaError


def check_heads(channels: int, heads: int) -> None:
    """Refuses channels that do not divide into these heads."""
    if channels < 1 or heads < 1 or channels % heads:
        raise TersaError(f"{channels} channels do not divide into {heads} heads. Choose a number of heads that does.")


def check_map(x: Tensor, channels: int) -> None:
    """Refuses anything but a batch of maps with these channels."""
    if x.ndim != 4 or x.shape[1] != channels:
        raise TersaError(f"This layer takes maps of shape (batch, {channels}, height, width), not {tuple(x.shape)}.")


def to_heads(x: Tensor, heads: int) -> Tensor:
    """Views a map as (B, heads, positions, D)."""
    return x.flatten(2).unflatten(1, (heads, -1)).mT


def from_heads(x: Tensor, height: int, width: int) -> Tensor:
    """Undoes `to_heads`, with the channels innermost in memory, which PyTorch's kernels prefer."""
    return x.transpose(1, 2).contiguous().permute(0, 2, 3, 1).reshape(x.shape[0], -1, height, width)


def window_size(height: int, width: int, largest: int) -> tuple[int, int]:
    """Returns the size of the fewest equal windows that tile a map, with at most `largest` a side."""
    return math.ceil(height / math.ceil(height / largest)), math.ceil(width / math.ceil(width / largest))


class OnMap(nn.Module):
    """A layer for sequences, which reads a map's positions row by row."""

    def __init__(self, layer: nn.Module, residual: bool = False) -> None:
        super().__init__()
        self.layer, self.residual = layer, residual

    def forward(self, x: Tensor) -> Tensor:
        output = self.layer(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])
        return x + output if self.residual else output


class Windows:
    """Tiles a map, which is padded at its right and bottom."""

    def __init__(self, height: int, width: int, size: tuple[int, int]) -> None:
        self.height, self.width, self.size = height, width, size
        self.down, self.across = math.ceil(height / size[0]), math.ceil(width / size[1])
        self.padding = 0, self.across * size[1] - width, 0, self.down * size[0] - height

    def split(self, x: Tensor) -> Tensor:
        """(B, C, H, W) to (windows · B, C, h, w). ONNX Runtime does this several times faster than one transpose."""
        x = F.pad(x, self.padding) if any(self.padding) else x
        for axis, count in (2, self.down), (3, self.across):
            x = torch.cat(x.chunk(count, axis)) if count > 1 else x
        return x

    def join(self, x: Tensor) -> Tensor:
        for axis, count in (3, self.across), (2, self.down):
            x = torch.cat(x.split([x.shape[0] // count] * count), axis) if count > 1 else x
        return x[..., : self.height, : self.width] if any(self.padding) else x
