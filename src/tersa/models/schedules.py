"""Token schedules: how many patch tokens are left after each block but the last."""

from collections.abc import Callable, Sequence

import numpy as np

from tersa.errors import TersaError
from tersa.models.spec import Architecture
from tersa.nn.reducers import find_reducer

Schedule = tuple[int, ...]
Fewest = Callable[[int], int]  # the fewest tokens that a reducer can leave of so many

DEFAULT_REDUCER, DEFAULT_KEEP_RATE = "ward", 0.7


def feasible(patches: int, wanted: Sequence[float] | np.ndarray, fewest: Fewest) -> Schedule:
    """The nearest schedule that a reducer can follow."""
    counts = [patches]
    for count in wanted:
        counts.append(min(max(round(count), fewest(counts[-1])), counts[-1]))
    return tuple(counts[1:])


def stages(depth: int) -> tuple[int, ...]:
    """Blocks 4, 7 and 10 of 12, counted from 1, or in proportion. The last block is never one."""
    return tuple(sorted({min(depth * quarter // 4 + 1, depth - 1) for quarter in (1, 2, 3)} - {0}))


def kept_shares(depth: int, keep_rate: float) -> list[float]:
    """Returns the share of the patches that is left after each block, with a cut at each stage."""
    cuts = [sum(stage <= block for stage in stages(depth)) for block in range(1, depth + 1)]
    return [keep_rate**count for count in cuts]


def staged_schedule(arch: Architecture, reducer: str, keep_rate: float) -> Schedule:
    """Returns the schedule that keeps `keep_rate` of the tokens at each stage."""
    wanted = [arch.patches * share for share in kept_shares(arch.depth, keep_rate)[:-1]]
    return feasible(arch.patches, wanted, find_reducer(reducer).fewest)


def check_keep_rate(keep_rate: float | None) -> None:
    """Refuses one that is no share of the tokens."""
    if keep_rate is not None and not 0 < keep_rate <= 1:
        raise TersaError(f"keep_rate must be above 0 and at most 1, not {keep_rate}.")
