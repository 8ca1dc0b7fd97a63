"""On a GPU the original is so fast that it labels every view, and the draft sees each only once."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tersa.data.device_decoder import DeviceDecoder
from tersa.jobs.speedup.cascade.distil import MIXED_SHARE, Imitation
from tersa.models.devices import TorchRun
from tersa.training.cluster import Cluster

VIEWS_PER_MINUTE = 150_000  # that a draft is given: 300,000 at its first size, by default
BATCH, PARTS = 128, 8  # each part of a batch has one orientation


@dataclass
class FreshViews(Imitation):
    """Turned images, and blends of two (mixup). They are made on the device, from pictures that stay there."""

    original: TorchRun = field(kw_only=True)
    minutes: float = field(kw_only=True)
    cluster: Cluster = field(kw_only=True)

    def __post_init__(self) -> None:
        self.size, self.batch = max(round(VIEWS_PER_MINUTE * self.minutes), BATCH), BATCH

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        pictures = torch.from_numpy(np.stack(self.images.pictures)).to(self.device)
        decoder = DeviceDecoder(self.images.preprocess, str(self.device))
        for batch in indices:
            random = np.random.default_rng([self.seed, *batch])
            pixels = decoder.normalize(self.views(pictures, len(batch), random))
            with self.cluster.autocast(self.cluster.best_precision()):
                targets = self.original.forward(pixels).float()
            whole = np.array(pixels.shape[2:])
            size = np.ceil(whole * random.uniform(self.head.smallest_crop, 1)).astype(np.int64)
            rows, columns = map(slice, start := random.integers(whole - size + 1), start + size)
            yield pixels[:, :, rows, columns], targets

    def views(self, pictures: Tensor, count: int, random: np.random.Generator) -> list[Tensor]:
        first, second = pictures[torch.from_numpy(random.integers(len(pictures), size=(2, count))).to(self.device)]
        shares = np.where(random.random(count) < MIXED_SHARE, random.uniform(0.5, 1, count), 1)
        blends = second.float().lerp(first.float(), torch.from_numpy(shares).to(self.device).float().view(-1, 1, 1, 1))
        views = list[Tensor]()
        for part in blends.round().tensor_split(PARTS):
            mirrored, turns = self.orientations[random.integers(len(self.orientations))]
            views += (part.flip(2) if mirrored else part).rot90(turns, (1, 2))
        return views
