"""What every Φ takes and gives."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.nn.precision import full_precision, widened
from tersa.nn.state import State


@dataclass
class Rows(State):
    """Keys and values, (B, heads, rows, D), that stand for `tokens` tokens. `bias` goes onto their logits."""

    keys: Tensor
    values: Tensor
    bias: Tensor | None
    tokens: int
    lengths: tuple[int, ...] = ()  # of the rows, where they are segments

    def extended(self, keys: Tensor, values: Tensor) -> "Rows":
        """Adds a row for each of these tokens."""
        bias = None if self.bias is None else F.pad(self.bias, (0, keys.shape[2]))
        keys, values, added = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2), keys.shape[2]
        return Rows(keys, values, bias, self.tokens + added)


def rows_at(x: Tensor, places: Tensor) -> Tensor:
    """Picks (B, heads, count) rows of (B, heads, N, D). `take_along_dim` does the same, but is slower on a CPU."""
    return x.gather(2, places[..., None].expand(-1, -1, -1, x.shape[3]))


class Moments(State):
    """The mean and covariance of the queries that share each key head, with older ones fading by `decay` a token."""

    def __init__(self, decay: float = 1.0) -> None:
        self.decay = decay
        self.products: Tensor | None = None  # Σ [q, 1] [q, 1]ᵀ, which holds the sum and the count too

    def add(self, queries: Tensor, heads: int) -> "Moments":
        count, wide = queries.shape[2], widened(queries.detach())
        ages = torch.arange(count - 1, -1, -1, dtype=wide.dtype, device=wide.device)
        weighed = F.pad(wide * wide.shape[3] ** -0.5, (0, 1), value=1) * self.decay ** (ages[:, None] / 2)
        weighed = weighed.unflatten(1, (heads, -1)).flatten(2, 3)
        with full_precision(wide):
            added = weighed.mT @ weighed
        self.products = added if self.products is None else added.add_(self.products, alpha=self.decay**count)
        return self

    def mean_and_covariance(self) -> tuple[Tensor, Tensor]:
        """Returns the moments of q / √D, whose product with a key is a logit."""
        assert self.products is not None
        shares = self.products / self.products[..., -1:, -1:]
        mean = shares[..., -1, :-1]
        return mean, shares[..., :-1, :-1] - mean[..., None] * mean[..., None, :]


@dataclass(frozen=True)
class Sizes:
    heads: int  # of keys
    width: int  # of one head
    measurements: int  # the most rows that will be asked for
    learned: bool = False
    tied: bool = True  # one Φ for keys and values
    seed: int = 0
    learned_length: int = 1024  # how many of a random Φ's columns learn


class Phi(nn.Module):
    reads_queries = is_random = False

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes

    def forward(self, old: Rows | None, keys: Tensor, values: Tensor, count: int, queries: Moments | None) -> Rows:
        """Returns at most `count` rows for the tokens behind `old`, and these after them."""
        raise NotImplementedError

    def at_once(self, old: Rows | None, keys: Tensor, values: Tensor, count: int, queries: Moments | None) -> Rows:
        """The same for a whole prompt, where a few tokens at a time would be too slow."""
        return self(old, keys, values, count, queries)


class Latest(Phi):
    """The baseline: keeps the latest tokens, and forgets the rest."""

    def forward(self, old: Rows | None, keys: Tensor, values: Tensor, count: int, queries: Moments | None) -> Rows:
        rows = old.extended(keys, values) if old else Rows(keys, values, None, keys.shape[2])
        return Rows(rows.keys[:, :, -count:], rows.values[:, :, -count:], None, rows.tokens)
