"""What a model trains on: views of pictures or, computed once, what its frozen part makes of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from tersa.data.augment import PictureViews
from tersa.data.boxes.views import SceneViews
from tersa.data.stream import batched
from tersa.progress import track
from tersa.training.cluster import Cluster, Precision

FROZEN_BATCH = 8

Fields = Sequence[Tensor | None]  # what a frozen part gives, each with a row per image
Batch = Tensor | Fields
Views = PictureViews | SceneViews


@dataclass(frozen=True)
class Pixels:
    views: Views
    cluster: Cluster

    def batches(self, indices: Sequence[Sequence[int]], view: int) -> Iterator[Tensor]:
        on_gpu = self.cluster.device.type == "cuda"
        loader: DataLoader = DataLoader(
            _OneView(self.views, view),
            batch_sampler=[list(batch) for batch in indices],
            num_workers=min(self.cluster.threads, 16) if on_gpu else 0,  # on a CPU they would take the model's cores
            pin_memory=on_gpu,
        )
        return (pixels.to(self.cluster.device, non_blocking=True) for pixels in loader)


@dataclass(frozen=True)
class _OneView(torch.utils.data.Dataset):
    views: Views
    view: int

    def __getitem__(self, index: int) -> np.ndarray:
        return self.views.preprocess.normalize(self.views.picture(index, self.view)[None])[0]


class Frozen:
    """What `compute` gives for the first few views of each picture."""

    def __init__(
        self, pixels: Pixels, compute: Callable[[Tensor], Fields], views: int, precision: Precision, title: str
    ) -> None:
        self.device, count = pixels.cluster.device, len(pixels.views)
        # Always in the same batches, as rounding depends on them, and a resumed run must see the same numbers.
        indices = list(batched(range(count), FROZEN_BATCH))
        batches = (batch for view in range(views) for batch in pixels.batches(indices, view))
        self.fields: list[Tensor | None] = []
        for view, rows in track([(view, rows) for view in range(views) for rows in indices], title):
            with torch.no_grad(), pixels.cluster.autocast(precision):
                computed = compute(next(batches))
            self.fields = self.fields or [
                None if field is None else torch.empty(views, count, *field.shape[1:], dtype=field.dtype)
                for field in computed
            ]
            for stored, field in zip(self.fields, computed, strict=True):
                if stored is not None and field is not None:
                    stored[view, rows] = field.cpu()

    def batches(self, indices: Sequence[Sequence[int]], view: int) -> Iterator[Batch]:
        for rows in indices:
            yield [None if field is None else field[view, list(rows)].to(self.device) for field in self.fields]


Inputs = Pixels | Frozen
