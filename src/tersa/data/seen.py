"""Pictures that a job has met, so that it knows them again under any name, and knows their near-copies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from tersa.data.near_copies import earlier_copies, thumbnails_of
from tersa.data.stream import picture_digest

_no_digests = partial(np.zeros, 0, np.uint64)


def short_digest(picture: np.ndarray) -> int:
    return int(picture_digest(picture)[:16], 16)


@dataclass(frozen=True, eq=False)
class Seen:
    """Each array has a row per distinct picture."""

    digests: np.ndarray = field(default_factory=_no_digests)
    groups: np.ndarray = field(default_factory=_no_digests)  # the digest of the first among its near-copies
    thumbnails: np.ndarray = field(default_factory=partial(np.zeros, 0, np.uint8))

    def adding(self, pictures: Sequence[np.ndarray], digests: np.ndarray) -> Self:
        firsts = np.sort(np.unique(digests, return_index=True)[1])
        new = firsts[~np.isin(digests[firsts], self.digests)]
        thumbnails = np.array([*self.thumbnails, *(thumbnails_of(pictures[index]) for index in new)], np.uint8)
        groups = np.concatenate([self.groups, digests[new]])
        for index, earlier in enumerate(earlier_copies(thumbnails, len(self.groups)), len(self.groups)):
            groups[index] = groups[earlier]
        return type(self)(np.concatenate([self.digests, digests[new]]), groups, thumbnails)

    def groups_of(self, digests: np.ndarray) -> np.ndarray:
        by_digest = dict(zip(self.digests, self.groups, strict=True))
        return np.array([by_digest[digest] for digest in digests], np.uint64)
