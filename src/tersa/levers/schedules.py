"""Plans token schedules from a few measurements: of what a cut at each block costs, and of what it saves."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import isotonic_regression, nnls

from tersa.models.schedules import Fewest, Schedule, feasible

MAX_PROBES = 6  # blocks; the harm of a cut at those between is interpolated
MAX_COUNTS = 200  # the token counts that the planner chooses among
MIN_GAIN = 0.015  # the least gain in time from one planned schedule to the next


def even_schedule(patches: int, blocks: int, left: float, fewest: Fewest) -> Schedule:
    """The same number fewer at each block, down to the share `left`."""
    return feasible(patches, np.linspace(1, left, blocks + 1)[1:] * patches, fewest)


def probe_schedules(patches: int, blocks: int, fewest: Fewest) -> list[Schedule]:
    """One cut each, from early to late. Late cuts harm less, so they go deeper, to stand clear of int8's noise."""
    probes = []
    for block in np.unique(np.linspace(0, blocks - 1, MAX_PROBES).round().astype(np.int64)):
        left = np.interp(block / blocks, [0, 0.4, 0.8], [0.8, 0.55, 0.2])
        probes.append(feasible(patches, [patches] * block + [left * patches] * (blocks - block), fewest))
    return probes


@dataclass(frozen=True)
class Planner:
    """Harm and time, each as a sum over blocks, so that dynamic programming finds the best trade between them.

    Going from n to m of N tokens at block b harms by sensitivity[b] · (log²(N/m) − log²(N/n)) · (1 + log(n/m)).
    The last factor is there because a large step has to take poor matches too.
    """

    patches: int
    sensitivity: np.ndarray  # per block
    prices: np.ndarray  # time per term of `_work`

    @classmethod
    def fit(cls, patches: int, harms: dict[Schedule, float], times: dict[Schedule, float]) -> Self:
        """Fits the planner to measurements. `harms` are those of `probe_schedules`, in its order."""
        depths = np.array([_depth(patches, *_steps(patches, schedule))[:-1] for schedule in harms])
        # Each probe adjusts the block where its cut begins. Deep cuts run on into later blocks, hence the repeats.
        starts, observed = (depths > 0).argmax(1), np.array(list(harms.values()))
        observed = np.maximum(observed, max(observed.max(), 1e-12) * 1e-3)  # noise can make one negative
        sensitivity = np.ones(depths.shape[1])
        for _ in range(10):
            logs = np.log(sensitivity[starts] * observed / (depths @ sensitivity))
            falling = isotonic_regression(logs, increasing=False).x  # a later cut passes through fewer blocks
            sensitivity = np.exp(np.interp(np.arange(len(sensitivity)), starts, falling))
        work = np.array([_total_work(patches, schedule) for schedule in times])
        return cls(patches, sensitivity, nnls(work, np.array(list(times.values())))[0])

    def time(self, schedule: Schedule) -> float:
        return float(_total_work(self.patches, schedule) @ self.prices)

    def schedules(self, fewest: Fewest) -> list[Schedule]:
        """Schedules from mild to severe, each the least harmful at its time."""
        found: list[Schedule] = []
        last = self.time((self.patches,) * len(self.sensitivity))
        for weight in np.geomspace(1e4 / self.sensitivity.min(), 1e-2 / self.sensitivity.max(), 400) * last:
            schedule = self.best(weight, fewest)
            if self.time(schedule) < last * (1 - MIN_GAIN):
                found.append(schedule)
                last = self.time(schedule)
        return found

    def best(self, weight: float, fewest: Fewest) -> Schedule:
        """The schedule with the least time + weight · harm."""
        counts = np.unique(np.linspace(1, self.patches, MAX_COUNTS).round().astype(np.int64))
        before, after = counts[:, None], counts[None]
        allowed = (after <= before) & (after >= np.array([fewest(count) for count in counts])[:, None])
        time = np.where(allowed, _work(self.patches, before, after) @ self.prices, np.inf)
        depth = _depth(self.patches, before, after)
        remaining, choices = time.diagonal(), []  # the last block does not reduce
        for sensitivity in self.sensitivity[::-1]:
            total = time + weight * sensitivity * depth + remaining
            remaining = total.min(1)
            choices.append(total.argmin(1))
        path = [len(counts) - 1]
        for choice in reversed(choices):
            path.append(choice[path[-1]])
        return tuple(int(counts[index]) for index in path[1:])


def _steps(patches: int, schedule: Schedule) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that enter and that leave each block, the last included."""
    return np.array([patches, *schedule]), np.array([*schedule, schedule[-1]])


def _depth(patches: int, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return (np.log(patches / after) ** 2 - np.log(patches / before) ** 2) * (1 + np.log(before / after))


def _work(patches: int, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """A block's fixed cost, its linear layers (two thirds of them after the cut), its attention and its reducer."""
    before, after = np.broadcast_arrays(before / patches, after / patches)
    return np.stack(
        [np.ones_like(before), (before + 2 * after) / 3, before**2, (after < before) * (1 + before) / 2], -1
    )


def _total_work(patches: int, schedule: Schedule) -> np.ndarray:
    return _work(patches, *_steps(patches, schedule)).sum(0)
