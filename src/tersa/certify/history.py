"""Which images the earlier runs to a folder have used, and in what order."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from tersa.data.near_copies import Seen
from tersa.deploy.atomic import write_file
from tersa.errors import TersaError

HISTORY = "steps/images.safetensors"  # in the work folder


@dataclass(frozen=True, eq=False)
class History:
    seen: Seen = field(default_factory=Seen)
    order: np.ndarray = field(default_factory=partial(np.zeros, 0, np.uint64))  # of the last run's groups
    seed: int = 0

    @classmethod
    def read(cls, work: Path) -> Self:
        """It is empty if there is no such work folder."""
        try:
            arrays = safetensors.numpy.load((work / HISTORY).read_bytes())
            seen = Seen(arrays["digests"], arrays["groups"], arrays["thumbnails"])
            return cls(seen, arrays["order"], int(arrays["seed"].tobytes()))
        except FileNotFoundError:
            return cls()
        except (SafetensorError, KeyError) as error:
            raise TersaError(
                f"{work / HISTORY} is damaged, so the images that were used are unknown. Restore it, or remove {work}."
            ) from error

    def write(self, work: Path) -> None:
        arrays = vars(self.seen) | {"order": self.order, "seed": np.frombuffer(b"%d" % self.seed, np.uint8)}
        write_file(work / HISTORY, safetensors.numpy.save(arrays))
