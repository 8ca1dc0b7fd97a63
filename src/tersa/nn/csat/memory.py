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


class BoundedMemory(KeyValues):
    """Exact keys, with compressed rows among them from the place `start`."""

    def __init__(self, layout: Layout, start: int) -> None:
        super().__init__(layout.budget)
        self.layout, self.start, self.moments = layout, start, Moments(QUERY_DECAY)
        self.rows: Rows | None = None  # with no keys or values of its own, as those are in the buffers
        self.biases: Tensor | None = None  # the rows', padded once to the whole budget

    @property
    def row_count(self) -> int:
        return self.layout.rows if self.rows else 0

    def bias(self) -> Tensor | None:
        if self.biases is None:
            return None
        beyond = self.length - self.biases.shape[2]
        return F.pad(self.biases, (0, beyond)) if beyond > 0 else self.biases.narrow(2, 0, self.length)

    def held_rows(self) -> Rows | None:
        keys, values = (x[:, :, self.start : self.start + self.row_count] for x in self.held())
        return self.rows and replace(self.rows, keys=keys, values=values)

    def hold(self, rows: Rows, keys: Tensor, values: Tensor) -> None:
        """These rows and then these exact keys, in place of all that follows `start`."""
        kept = rows.extended(keys, values)
        self.rewind(self.start)
        self.append(kept.keys, kept.values)
        self.rows = replace(rows, keys=rows.keys[:, :, :0].clone(), values=rows.values[:, :, :0].clone())
        after = self.layout.budget - self.start - self.row_count
        self.biases = None if rows.bias is None else F.pad(rows.bias, (self.start, after))


class Memory(BoundedMemory):
    """Never more than `layout.budget` keys, in the order of the layout."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, start=layout.first)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, phi: Phi) -> tuple[Tensor, int]:
        """Attends for more tokens, (B, heads, N, D). Also returns how many of them saw no compressed row."""
        blocks, start, exact = [], 0, 0
        while start < keys.shape[2]:
            if self.length == self.layout.budget:
                self._squeeze(phi)
            span = slice(start, start + self.layout.budget - self.length)
            start = span.stop
            held = self.append(keys[:, :, span], values[:, :, span])
            blocks.append(attend_causally(queries[:, :, span], *held, self.bias()))
            exact += 0 if self.rows else blocks[-1].shape[2]
            if phi.reads_queries:
                self.moments.add(queries[:, :, span], keys.shape[1])
        return torch.cat(blocks, 2), exact

    def _squeeze(self, phi: Phi) -> None:
        layout = self.layout
        edges = [layout.first + self.row_count, layout.budget - layout.recent]
        _, finished, recent = zip(*(x.tensor_split(edges, 2) for x in self.held()), strict=True)
        self.hold(phi(self.held_rows(), *finished, layout.rows, self.moments if phi.reads_queries else None), *recent)
