"""Token merging (ToMe), arXiv 2210.09461."""

from torch import Tensor
from torch.nn.functional import normalize

from tersa.nn.reducers.base import Tokens
from tersa.nn.reducers.merging import Merger


class ToMe(Merger):
    """Merges the tokens whose keys, averaged over heads, are most alike."""

    def costs(self, tokens: Tokens) -> Tensor:
        keys = tokens.keys.float().unflatten(-1, (self.site.heads, -1)).mean(2)
        first, second = self.sets(normalize(keys, dim=-1))
        return -(first @ second.mT)
