"""The causal form: first tokens, compressed rows of finished blocks and recent tokens, under one softmax."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.nn.causal import attend_causally
from tersa.nn.csat.phi import Moments, Phi, Rows
from tersa.nn.state import KeyValues

QUERY_DECAY = 0.99  # the next queries resemble the last hundred, as rotary positions turn them


@dataclass(frozen=True)
class Layout:
    """Once all places are taken, `block` tokens join the rows."""

    first: int
    rows: int
    block: int
    recent: int
    best: int = 0  # older keys that a `ScoredMemory` keeps exactly

    @property
    def budget(self) -> int:
        return self.first + self.rows + self.block + self.recent + self.best


class Memory(KeyValues):
    """Never more than `layout.budget` keys, in the order of the layout."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.budget)
        self.layout, self.queries = layout, Moments(QUERY_DECAY)
        self.rows: Rows | None = None  # with no keys or values of its own, as those are in the buffers

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, phi: Phi) -> tuple[Tensor, int]:
        """For more tokens, as (B, heads, N, D). Also returns how many of them saw no compressed row."""
        blocks, start, exact = [], 0, 0
        while start < keys.shape[2]:
            if self.length == self.layout.budget:
                self._squeeze(phi)
            span = slice(start, start := start + self.layout.budget - self.length)
            held = self.append(keys[:, :, span], values[:, :, span])
            blocks.append(attend_causally(queries[:, :, span], *held, self._bias()))
            exact += 0 if self.rows else blocks[-1].shape[2]
            if phi.reads_queries:
                self.queries.add(queries[:, :, span], keys.shape[1])
        return torch.cat(blocks, 2), exact

    def _bias(self) -> Tensor | None:
        if self.rows is None or self.rows.bias is None:
            return None
        return F.pad(self.rows.bias, (self.layout.first, self.length - self.layout.first - self.layout.rows))

    def _squeeze(self, phi: Phi) -> None:
        layout, old = self.layout, self.layout.rows if self.rows else 0
        sizes = [layout.first, old, layout.rows + layout.block - old, layout.recent]
        _, compressed, finished, recent = zip(*(x.split(sizes, 2) for x in self.held()), strict=True)
        before = self.rows and replace(self.rows, keys=compressed[0], values=compressed[1])
        rows = phi(before, *finished, layout.rows, self.queries if phi.reads_queries else None)
        kept = rows.extended(*recent)
        self.rewind(layout.first)
        self.append(kept.keys, kept.values)
        self.rows = replace(rows, keys=rows.keys[:, :, :0].clone(), values=rows.values[:, :, :0].clone())
