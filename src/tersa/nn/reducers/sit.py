"""Token slimming (SiT), arXiv 2111.12624."""

import torch
from torch import Tensor, nn

from tersa.nn.reducers.base import Site
from tersa.nn.reducers.patchmerger import PatchMerger


class SiT(PatchMerger):
    """Like patchmerger, scored by an MLP with a learned temperature."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        width, hidden = site.width, site.width // 2
        self.score = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, site.keep, bias=False)
        )
        self.sharpness = nn.Parameter(torch.ones(1))  # one over the temperature

    def scores(self, patches: Tensor) -> Tensor:
        return self.score(patches) * self.sharpness
