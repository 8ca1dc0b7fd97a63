"""A pretrained model's real queries, keys and values, and the exact attention on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tersa.adapt.compress.model import SITES, with_sites
from tersa.adapt.compress.site import Site
from tersa.nn.multi_head import attention_weights
from tersa.progress import track


@dataclass(frozen=True)
class Window:
    """Each tensor is (1, heads, N, D), with the heads of all layers side by side."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    causal: bool

    def exact(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs of those queries, and the entropies of their maps in nats."""
        group, every = self.queries.shape[1] // self.keys.shape[1], torch.arange(self.keys.shape[2])
        keys, values = (x.repeat_interleave(group, 1) for x in (self.keys, self.values))
        weights = attention_weights(
            self.queries[:, :, positions], keys, every <= positions[:, None] if self.causal else None
        )
        return weights @ values, torch.special.entr(weights).sum(3)


class _Recorder(Site):
    def continued(self, memory: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self.seen = queries, keys, values, True
        return super().continued(memory, queries, keys, values)

    def compressed(self, keys: Tensor, values: Tensor, queries: Any) -> Any:
        self.seen = queries, keys, values, False
        return super().compressed(keys, values, queries)


@torch.no_grad()
def capture(model: Any, windows: list[np.ndarray]) -> list[Window]:
    """Runs the model on each window, and keeps every attention's inputs."""
    recording, found = with_sites(model, _Recorder), []
    for window in track(windows, "Running the model"):
        recording.base_model(torch.tensor(window[None], dtype=torch.long), use_cache=False)
        queries, keys, values, causal = zip(*(site.seen for site in getattr(recording, SITES)), strict=True)
        found.append(Window(torch.cat(queries, 1), torch.cat(keys, 1), torch.cat(values, 1), causal[0]))
    return found
