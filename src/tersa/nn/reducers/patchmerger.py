"""PatchMerger, arXiv 2202.12015."""

from torch import Tensor, nn

from tersa.nn.reducers.base import Reduced, Reducer, Site, Tokens


class PatchMerger(Reducer):
    """Each output token is a softmax-weighted mean of all inputs, scored by one linear map."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        # Biases would cancel in the softmax over tokens.
        self.score = nn.Sequential(nn.LayerNorm(site.width, bias=False), nn.Linear(site.width, site.keep, bias=False))

    def scores(self, patches: Tensor) -> Tensor:
        """(B, inputs, outputs)"""
        return self.score(patches)

    def forward(self, tokens: Tokens, remove: int) -> Reduced:
        patches = tokens.values[:, self.prefix :]
        shares = self.scores(patches).softmax(1)
        sizes = tokens.sizes.new_ones(patches.shape[0], self.site.keep)
        return self.replaced(tokens, shares.mT @ patches, sizes, shares.argmax(-1))
