"""What a classifier trains on: views of pictures or, computed once, what its frozen blocks make of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from tersa.data.augment import Augment, augmented
from tersa.data.stream import Picture, batched, open_picture
from tersa.jobs.train.cluster import Cluster, Precision
from tersa.models.preprocess import Preprocess
from tersa.models.vit import State, ViT
from tersa.progress import track

FROZEN_BATCH = 8


class Inputs(Protocol):
    def batches(self, indices: Sequence[Sequence[int]], view: int) -> Iterator[Tensor | State]:
        """View 0 is the plain picture."""


@dataclass(frozen=True)
class Pixels:
    pictures: Sequence[Picture]
    preprocess: Preprocess
    augment: Augment
    cluster: Cluster

    def batches(self, indices: Sequence[Sequence[int]], view: int) -> Iterator[Tensor]:
        on_gpu = self.cluster.device.type == "cuda"
        loader: DataLoader = DataLoader(
            _Views(self.pictures, self.preprocess, self.augment if view else "none", view),
            batch_sampler=[list(batch) for batch in indices],
            num_workers=min(self.cluster.threads, 16) if on_gpu else 0,  # on a CPU they would take the model's cores
            pin_memory=on_gpu,
        )
        return (pixels.to(self.cluster.device, non_blocking=True) for pixels in loader)


@dataclass(frozen=True)
class _Views(torch.utils.data.Dataset):
    pictures: Sequence[Picture]
    preprocess: Preprocess
    augment: Augment
    view: int

    def __getitem__(self, index: int) -> np.ndarray:
        image, random = open_picture(self.pictures[index], self.preprocess), np.random.default_rng([self.view, index])
        return self.preprocess.normalize(augmented(image, self.preprocess, self.augment, random)[None])[0]


class Frozen:
    """The state after a model's first blocks, for a few views of each picture, which then take turns."""

    def __init__(self, pixels: Pixels, vit: ViT, blocks: int, views: int, precision: Precision, title: str) -> None:
        self.device, self.views, count = pixels.cluster.device, views, len(pixels.pictures)
        # Always in the same batches, as rounding depends on them, and a resumed run must see the same numbers.
        indices = list(batched(range(count), FROZEN_BATCH))
        batches = (batch for view in range(views) for batch in pixels.batches(indices, view))
        self.fields: list[Tensor | None] = []
        for view, rows in track([(view, rows) for view in range(views) for rows in indices], title):
            with torch.no_grad(), pixels.cluster.autocast(precision):
                state = vit.advance(vit.start(next(batches)), stop=blocks)
            self.fields = self.fields or [
                None if field is None else torch.empty(views, count, *field.shape[1:], dtype=field.dtype)
                for field in state
            ]
            for stored, field in zip(self.fields, state, strict=True):
                if stored is not None and field is not None:
                    stored[view, rows] = field.cpu()

    def batches(self, indices: Sequence[Sequence[int]], view: int) -> Iterator[State]:
        for rows in indices:
            yield State._make(
                None if field is None else field[view % self.views, list(rows)].to(self.device) for field in self.fields
            )

    @staticmethod
    def bytes_per_view(vit: ViT, blocks: int) -> int:
        with torch.device("meta"), torch.no_grad():
            model = ViT(vit.spec).eval()
            state = model.advance(model.start(torch.empty(1, 3, *vit.preprocess.crop)), stop=blocks)
        return sum(4 * math.prod(field.shape) for field in state if field is not None)
