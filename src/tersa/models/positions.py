"""Where each token stands once patches have merged, for rotary positions and relative position bias.

B images, P patches, N tokens. `holders` (B, P) says which patch token holds each patch, or -1 if it was dropped.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.models.spec import Architecture, PositionTable
from tersa.nn.precision import full_precision

Grid = tuple[int, int]

PREFIX_PAIRS = 3  # the last rows of a bias table: from the prefix to a patch, from a patch to it, and within it


class Placement(NamedTuple):
    """What attention needs to know of the tokens' places. B is 1 while no token has merged."""

    rotation: Tensor | None = None  # (B, N, head width): cosines, then sines
    offsets: Tensor | None = None  # (B, N, N): each pair's row in a bias table
    grids: tuple[Grid, Grid] | None = None  # the weights' grid and the input's, for a bias table


def coordinates(grid: Grid, device: torch.device | None = None) -> Tensor:
    """Returns each patch's row and column, as (P, 2)."""
    return torch.cartesian_prod(*(torch.arange(side, dtype=torch.float32, device=device) for side in grid))


def followed(holders: Tensor, destinations: Tensor, protected: int) -> Tensor:
    """The holders after a reducer's step."""
    moved = destinations.gather(1, holders.clamp_min(0) + protected)
    return torch.where((holders < 0) | (moved < 0), -1, moved - protected)


def token_means(per_patch: Tensor, holders: Tensor | None, count: int) -> Tensor:
    """Averages (P, K) over the patches that each patch token holds, to (B, count, K)."""
    if holders is None:
        return per_patch[None]
    members = (holders[:, None] == torch.arange(count, device=holders.device)[:, None]).to(per_patch.dtype)
    with full_precision(members):
        return members @ per_patch / members.sum(-1, keepdim=True).clamp_min(1)


def patch_rotations(rotary: Tensor, places: Tensor) -> Tensor:
    """Cosines, then sines. The rows of `rotary` are the first patch's angles, and their steps down and across."""
    rotary = rotary.float()
    angles = rotary[0] + places[..., :1] * rotary[1] + places[..., 1:] * rotary[2]
    return torch.cat([angles.cos(), angles.sin()], -1)


def merged_rotations(rotary: Tensor, places: Tensor, holders: Tensor | None, count: int) -> Tensor:
    """The mean of the patches' rotations, so a frequency fades out where they disagree on it."""
    return token_means(patch_rotations(rotary, places), holders, count)


def placement(
    arch: Architecture, own: Grid, rotary: Tensor | None, holders: Tensor | None, protected: int, x: Tensor
) -> Placement:
    """Works out the rotations and offsets of the tokens of x. The weights were made for the grid `own`."""
    if rotary is None and not arch.relative_bias:
        return Placement()
    places, count = coordinates(arch.grid, x.device), x.shape[1] - protected
    rotation = offsets = None
    if rotary is not None:
        rotation = merged_rotations(resampled_rotary(rotary, own, arch.grid), places, holders, count)
        still = patch_rotations(torch.zeros_like(rotary), places[:1])
        rotation = torch.cat([still.expand(rotation.shape[0], protected, -1), rotation], 1)
    if arch.relative_bias:
        offsets = pair_offsets(arch.grid, token_means(places, holders, count).round().long(), protected)
    return Placement(rotation, offsets, (own, arch.grid))


def pair_offsets(grid: Grid, places: Tensor, protected: int) -> Tensor:
    """Returns each pair's row in BEiT's bias table, from the (B, count, 2) places of the patch tokens."""
    distances = bias_rows(grid) - PREFIX_PAIRS
    codes = places[..., 0] * (2 * grid[1] - 1) + places[..., 1]
    offsets = F.pad(codes[:, :, None] - codes[:, None] + distances // 2, (protected, 0), value=distances + 1)
    offsets = F.pad(offsets, (0, 0, protected, 0), value=distances)
    offsets[:, :protected, :protected] = distances + 2
    return offsets


def bias_rows(grid: Grid) -> int:
    """Returns how many rows a bias table has for this grid."""
    return (2 * grid[0] - 1) * (2 * grid[1] - 1) + PREFIX_PAIRS


def rotated(x: Tensor, rotation: Tensor, interleaved: bool) -> Tensor:
    """Rotates (B, N, heads, head width). A channel turns with its neighbour, or with the one half a head away."""
    cos, sin = rotation[:, : x.shape[1], None].to(x.dtype).chunk(2, -1)
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1 if interleaved else -2).flatten(-2)


def fitted_rotary(cos: Tensor, sin: Tensor, grid: Grid) -> Tensor:
    """Fits our angles to another library's (P, head width / 2) tables, whose angles must grow evenly."""
    turns = torch.complex(cos.double(), sin.double()).unflatten(0, grid)
    down, across = (turns[1:] * turns[:-1].conj()).sum((0, 1)), (turns[:, 1:] * turns[:, :-1].conj()).sum((0, 1))
    return torch.stack([turns[0, 0].angle(), down.angle(), across.angle()]).float()


def resampled_positions(positions: Tensor, table: PositionTable, grid: Grid) -> Tensor:
    """The (1, patches, width) positions for another grid over the same picture."""
    if table.grid == grid:
        return positions
    planes = positions.mT.unflatten(2, table.grid).float()
    return F.interpolate(planes, grid, mode=table.mode, antialias=table.antialias).flatten(2).mT.to(positions.dtype)


def resampled_rotary(rotary: Tensor, old: Grid, new: Grid) -> Tensor:
    """The angles for another grid. Where the first patch is turned at all, they are those of the patches' centres."""
    if old == new:
        return rotary
    steps = rotary[1:] * rotary.new_tensor([old[0] / new[0], old[1] / new[1]])[:, None]
    first = rotary[0] + rotary[0].any() * (steps - rotary[1:]).sum(0) / 2
    return torch.cat([first[None], steps])


def resampled_bias(weight: Tensor, old: Grid, new: Grid) -> Tensor:
    """A table of relative position bias, for another grid."""
    if old == new:
        return weight
    table = weight[:-PREFIX_PAIRS].T.unflatten(1, [2 * side - 1 for side in old])[None]
    table = F.interpolate(table, [2 * side - 1 for side in new], mode="bilinear")
    return torch.cat([table[0].flatten(1).T, weight[-PREFIX_PAIRS:]])


def resampled_places(weights: dict[str, Tensor], old: Grid, new: Grid) -> dict[str, Tensor]:
    """The rotary angles and the bias tables among these weights, for another grid."""
    changed = {}
    for name, weight in weights.items():
        if name == "rotary":
            changed[name] = resampled_rotary(weight, old, new)
        elif name.endswith(".relative_bias"):
            changed[name] = resampled_bias(weight, old, new).detach()
    return changed
