"""The images that earlier runs used. With them, each stays in its part when others are added."""

from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from tersa.data.seen import Seen


@dataclass(frozen=True, eq=False)
class History:
    seen: Seen = field(default_factory=Seen)
    order: np.ndarray = field(default_factory=partial(np.zeros, 0, np.uint64))  # of the last run's groups
    seed: int = 0

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray]) -> Self:
        seen = Seen(arrays["digests"], arrays["groups"], arrays["thumbnails"])
        return cls(seen, arrays["order"], int(arrays["seed"].tobytes()))

    def arrays(self) -> dict[str, np.ndarray]:
        return vars(self.seen) | {"order": self.order, "seed": np.frombuffer(b"%d" % self.seed, np.uint8)}
