"""Local-Global Attention (arXiv 2411.09604). The attention is over positions, as in the paper's equations."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.nn.convolutions import Depthwise
from tersa.nn.maps import Windows, check_heads, check_map, from_heads, to_heads, window_size
from tersa.nn.multi_head import attend, mean_weights

STRIDES = 1, 2, 4
BAND = 2048  # positions at a time on a CPU, so that a large map's Q, K and V stay in its cache
POSITIONS = 14  # the side of the learned position map


class LocalGlobalAttention(nn.Module):
    """(B, channels, H, W) in and out, at a cost that is linear in H · W.

    There is a local branch per entry of `local_kernels`, each attending within windows of at most `window` a side.
    The global branch attends over the whole map, with keys and values pooled to at most `global_keys` a side.
    `local_kernels=()` or `global_kernel=None` leaves a side out, and `learn_alpha=False` holds both α at 0.5.
    """

    def __init__(
        self,
        channels: int,
        num_heads: int = 4,
        *,
        local_kernels: Sequence[int] = (3, 5, 7),
        global_kernel: int | None = 11,
        learn_alpha: bool = True,
        window: int = 7,
        global_keys: int = 14,
    ) -> None:
        super().__init__()
        check_heads(channels, num_heads)
        kernels = [*local_kernels, *([] if global_kernel is None else [global_kernel])]
        if not kernels or min(*kernels, window, global_keys) < 1 or not all(kernel % 2 for kernel in kernels):
            raise TersaError("Local-Global Attention needs a branch, odd kernels, and sizes of at least 1.")
        self.channels = channels
        self.scales = nn.ModuleList(
            nn.Sequential(Depthwise(channels, 3, stride), nn.Conv2d(channels, channels, 1)) for stride in STRIDES
        )
        self.scale_weights = nn.Conv2d(channels, 1 + len(STRIDES), 1)
        self.positions = nn.Parameter(0.02 * torch.randn(1, channels, POSITIONS, POSITIONS))
        self.window = window
        sides: dict[str, list[_Branch]] = {
            "local": [_Local(channels, num_heads, kernel) for kernel in local_kernels],
            "global": [] if global_kernel is None else [_Global(channels, num_heads, global_kernel, global_keys)],
        }
        self.sides = [name for name, branches in sides.items() if branches]
        self.branches = nn.ModuleList(nn.ModuleList(sides[name]) for name in self.sides)
        self.alpha = (nn.Parameter if learn_alpha else nn.Buffer)(torch.full([len(self.sides)], 0.5))
        self.output = nn.Conv2d(channels, channels, 1)
        nn.init.dirac_(self.output.weight)  # a random mix would scramble the features that the block is given

    def forward(self, x: Tensor) -> Tensor:
        x = self._prepared(x)
        size = window_size(x.shape[2], x.shape[3], self.window)
        rows = size[0] * max(BAND // (size[0] * x.shape[3]), 1) if x.is_cpu else x.shape[2]
        # Each branch adds x to its attention, so x comes in once, by the sum of the α.
        bands = [self.alpha.sum() * band for band in x.split(rows, 2)]
        for alpha, side in zip(self.alpha, self._branches(), strict=True):
            for branch in side:
                for band, attended in zip(bands, branch(x, size, rows), strict=True):
                    band.addcmul_(attended, alpha / len(side))
        return torch.cat([self.output(bands.pop(0)) for _ in range(len(bands))], 2)  # each band's memory is reused

    def alphas(self) -> dict[str, float]:
        """Returns the weights of the sides "local" and "global"."""
        return dict(zip(self.sides, self.alpha.tolist(), strict=True))

    def received(self, x: Tensor) -> dict[str, Tensor]:
        """Returns each side's (B, H, W) map of the mean attention that a position gets."""
        x = self._prepared(x)
        size = window_size(x.shape[2], x.shape[3], self.window)
        maps = (torch.stack([branch.received(x, size) for branch in side]).mean(0) for side in self._branches())
        return dict(zip(self.sides, maps, strict=True))

    def keys_seen(self, height: int, width: int) -> list[int]:
        """Returns how many keys a query sees in each branch."""
        return [branch.keys_seen(height, width, self.window) for side in self._branches() for branch in side]

    def _branches(self) -> list[list["_Branch"]]:
        return [[branch for branch in side.children() if isinstance(branch, _Branch)] for side in self.branches]

    def _prepared(self, x: Tensor) -> Tensor:
        """The input mixed with three scales of itself, plus its positions."""
        check_map(x, self.channels)
        x = x.contiguous(memory_format=torch.channels_last)
        weights, mixed = self.scale_weights(x).softmax(1), x + _resized(self.positions, x)
        # The four weights sum to 1, and x is in all four parts.
        for index, scale in enumerate(self.scales, 1):
            mixed.addcmul_(weights[:, index : index + 1], _resized(scale(x), x))
        return mixed


def _resized(x: Tensor, like: Tensor) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    return x if x.shape[2:] == like.shape[2:] else F.interpolate(x, like.shape[2:], mode="bilinear")


class _Branch(nn.Module):
    """`forward(x, size, rows)` yields its attention for each band of `rows` rows. The windows are of `size`."""

    def __init__(self, channels: int, heads: int, kernel: int) -> None:
        super().__init__()
        self.heads, self.filter = heads, Depthwise(channels, kernel)
        self.query, self.key, self.value = (nn.Conv2d(channels, channels, 1, groups=heads) for _ in range(3))

    def received(self, x: Tensor, size: tuple[int, int]) -> Tensor:
        raise NotImplementedError

    def keys_seen(self, height: int, width: int, window: int) -> int:
        return math.prod(window_size(height, width, window))

    def projected(self, x: Tensor, *projections: nn.Module) -> list[Tensor]:
        return [to_heads(projection(x), self.heads) for projection in projections]


class _Local(_Branch):
    def forward(self, x: Tensor, size: tuple[int, int], rows: int) -> Iterator[Tensor]:
        for band in self.filter(x).split(rows, 2):
            windows = Windows(band.shape[2], band.shape[3], size)
            queries, keys, values = self.projected(windows.split(band), self.query, self.key, self.value)
            yield windows.join(from_heads(attend(queries, keys, values, _unpadded(windows, band)), *size))

    def received(self, x: Tensor, size: tuple[int, int]) -> Tensor:
        windows = Windows(x.shape[2], x.shape[3], size)
        queries, keys = self.projected(windows.split(self.filter(x)), self.query, self.key)
        return windows.join(mean_weights(queries, keys, _unpadded(windows, x)).reshape(-1, 1, *size))[:, 0]


def _unpadded(windows: Windows, x: Tensor) -> Tensor | None:
    """Which keys of each window are in the map."""
    return windows.split(torch.ones_like(x[:, :1])).flatten(2)[:, None] > 0 if any(windows.padding) else None


class _Global(_Branch):
    def __init__(self, channels: int, heads: int, kernel: int, most_keys: int) -> None:
        super().__init__(channels, heads, kernel)
        self.most_keys = most_keys

    def forward(self, x: Tensor, size: tuple[int, int], rows: int) -> Iterator[Tensor]:
        filtered = self.filter(x)
        keys, values = self.projected(self._pooled(filtered), self.key, self.value)
        for band in filtered.split(rows, 2):
            yield from_heads(attend(to_heads(self.query(band), self.heads), keys, values), *band.shape[2:])

    def received(self, x: Tensor, size: tuple[int, int]) -> Tensor:
        filtered = self.filter(x)
        pooled, (down, across) = self._pooled(filtered), self._cell(x)
        weights = mean_weights(*self.projected(filtered, self.query), *self.projected(pooled, self.key))
        spread = weights.unflatten(1, pooled.shape[2:]).repeat_interleave(down, 1).repeat_interleave(across, 2)
        return spread[:, : x.shape[2], : x.shape[3]]

    def keys_seen(self, height: int, width: int, window: int) -> int:
        return math.prod(math.ceil(side / math.ceil(side / self.most_keys)) for side in (height, width))

    def _cell(self, x: Tensor) -> list[int]:
        return [math.ceil(side / self.most_keys) for side in x.shape[2:]]

    def _pooled(self, x: Tensor) -> Tensor:
        """Pooling commutes with a 1×1 convolution, so it comes before those of the keys and values."""
        # There is no padding, but older ONNX Runtimes would count the overhang of the last cell as some.
        return x if self._cell(x) == [1, 1] else F.avg_pool2d(x, self._cell(x), ceil_mode=True, count_include_pad=False)
