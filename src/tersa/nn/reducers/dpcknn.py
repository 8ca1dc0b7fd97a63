"""Density-peak clustering with k nearest neighbours (DPC-KNN), as in TCFormer, arXiv 2204.08680."""

import torch
from torch import Tensor, nn

from tersa.nn.precision import full_precision
from tersa.nn.reducers.base import Reduced, Reducer, Site, Tokens, positions, smallest

NEIGHBOURS = 5  # a token is one of its own


class DpcKnn(Reducer):
    """Clusters tokens around density peaks, and takes a mean of each cluster with learned weights."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.score = nn.Linear(site.width, 1, bias=False)
        nn.init.zeros_(self.score.weight)  # a plain mean, to start with

    def forward(self, tokens: Tokens, remove: int) -> Reduced:
        values, sizes = tokens.values[:, self.prefix :], tokens.sizes[:, self.prefix :]
        keep = values.shape[1] - remove
        with torch.no_grad(), full_precision(values):
            homes = self.clusters(values.float(), keep)
        members = homes[:, None] == torch.arange(keep, device=homes.device)[:, None]
        shares = torch.where(members, self.score(values).mT, -torch.inf).softmax(-1)
        return self.replaced(tokens, shares @ values, (members * sizes[:, None]).sum(-1), homes)

    def clusters(self, values: Tensor, keep: int) -> Tensor:
        """Each token's nearest centre. Centres are dense, and far from any denser token."""
        order, lengths = positions(values[..., 0]), values.square().sum(-1)
        distances = (lengths[..., None] + lengths[:, None] - 2 * values @ values.mT).clamp_min(0) / values.shape[-1]
        # In logarithms, as exp(-distance) underflows on a ViT's large activations.
        density = -distances.topk(min(NEIGHBOURS, values.shape[1]), largest=False).values.mean(-1)
        mine, theirs = density[..., None], density[:, None]
        denser = (theirs > mine) | ((theirs == mine) & (order[:, None] < order[..., None]))
        isolation = torch.where(denser, distances, distances.amax(-1, keepdim=True)).amin(-1)
        centres = smallest(-density - isolation.clamp_min(1e-12).log() / 2, keep)
        centres = centres.gather(1, smallest(centres, keep))
        nearest = distances.gather(2, centres[:, None].expand(-1, values.shape[1], -1)).argmin(-1)
        return nearest.scatter(1, centres, positions(centres))
