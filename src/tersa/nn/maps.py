"""Between feature maps (B, C, H, W), windows, and the (B, heads, N, C / heads) that attention takes."""

import math

import torch.nn.functional as F
from torch import Tensor

from tersa.errors import TersaError


def check_heads(channels: int, heads: int) -> None:
    if channels < 1 or heads < 1 or channels % heads:
        raise TersaError(f"{channels} channels do not divide into {heads} heads. Choose a number of heads that does.")


def check_map(x: Tensor, channels: int) -> None:
    if x.ndim != 4 or x.shape[1] != channels:
        raise TersaError(f"This layer takes maps of shape (batch, {channels}, height, width), not {tuple(x.shape)}.")


def to_heads(x: Tensor, heads: int) -> Tensor:
    return x.flatten(2).unflatten(1, (heads, -1)).mT


def from_heads(x: Tensor, height: int, width: int) -> Tensor:
    return x.transpose(1, 2).reshape(x.shape[0], height, width, -1).permute(0, 3, 1, 2)


def window_size(height: int, width: int, largest: int) -> tuple[int, int]:
    """Of the fewest equal windows of at most `largest` a side that tile a map, so that little of them is padding."""
    return math.ceil(height / math.ceil(height / largest)), math.ceil(width / math.ceil(width / largest))


class Windows:
    """Tiles a map, which is padded at its right and bottom."""

    def __init__(self, height: int, width: int, size: tuple[int, int]) -> None:
        self.height, self.width, self.size = height, width, size
        self.down, self.across = math.ceil(height / size[0]), math.ceil(width / size[1])
        self.padding = 0, self.across * size[1] - width, 0, self.down * size[0] - height
        self.count = self.down * self.across

    def split(self, x: Tensor) -> Tensor:
        """(B, C, H, W) to (B · count, C, h, w)."""
        x = F.pad(x, self.padding) if any(self.padding) else x
        if self.count == 1:
            return x
        tiles = x.reshape(-1, x.shape[1], self.down, self.size[0], self.across, self.size[1])
        # Channels stay last in memory, where convolutions and attention are both fastest.
        return tiles.permute(0, 2, 4, 3, 5, 1).contiguous().flatten(0, 2).permute(0, 3, 1, 2)

    def join(self, x: Tensor) -> Tensor:
        if self.count > 1:
            tiles = x.unflatten(0, (-1, self.down, self.across)).permute(0, 1, 4, 2, 5, 3)
            x = tiles.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
        return x[..., : self.height, : self.width] if any(self.padding) else x
