"""The causal form for prompts: attend exactly, then keep the keys that the last queries heeded and merge the rest.

Choosing keys by the last queries is the idea of SnapKV, arXiv 2404.14469, which drops the others.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.nn.causal import attend_causally
from tersa.nn.csat.memory import BoundedMemory, Layout
from tersa.nn.csat.phi import Phi, rows_at
from tersa.nn.precision import full_precision, widened

# These three were tuned on SmolLM2. A key shares its score with more keys after it, as answers are copied forwards.
SCORING_QUERIES, SHARED_BEFORE, SHARED_AFTER = 32, 4, 8
SCORE_DECAY = 0.998  # per token, so that a long answer slowly makes room for what it needs next
MOMENT_QUERIES = 128


class ScoredMemory(BoundedMemory):
    """Compressed rows, then exact keys in their order. Between calls there are fewer than `layout.budget`."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, start=0)
        self.scores: Tensor | None = None  # of the exact keys that the last compression kept
        self.queries: list[Tensor] = []  # the last few since then, one by one, so that a step copies none

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, phi: Phi) -> tuple[Tensor, int]:
        """Attends for more tokens, (B, heads, N, D). Also returns how many of them saw no compressed row."""
        exact = 0 if self.rows else queries.shape[2]
        mixed = attend_causally(queries, *self.append(keys, values), self.bias())
        queries = queries.detach() if queries.requires_grad else queries
        if self.length >= self.layout.budget:
            self._compress(torch.cat([*self.queries, queries[:, :, -MOMENT_QUERIES:]], 2), phi)
        else:
            new = [queries] if queries.shape[2] == 1 else queries[:, :, -SCORING_QUERIES:].clone().split(1, 2)
            self.queries = [*self.queries, *new][-SCORING_QUERIES:]
        return mixed, exact

    def _compress(self, queries: Tensor, phi: Phi) -> None:
        layout, scores = self.layout, self._scores(queries[:, :, -SCORING_QUERIES:])
        ranks = F.pad(scores[..., layout.first : -layout.recent], (layout.first, layout.recent), value=torch.inf)
        order, staying = ranks.argsort(dim=2, descending=True, stable=True), layout.first + layout.best + layout.recent
        kept, leaving = (part.sort(2).values for part in order.tensor_split([staying], 2))
        exact = [x[:, :, self.row_count :] for x in self.held()]
        moments = self.moments.add(queries, scores.shape[1]) if phi.reads_queries else None
        keys, values = (rows_at(x, leaving) for x in exact)
        rows = phi.at_once(self.held_rows(), keys, values, layout.rows, moments)
        self.buffers = []  # the prompt's are freed
        self.hold(rows, *(rows_at(x, kept) for x in exact))
        self.scores, self.queries = scores.gather(2, kept), []

    @torch.no_grad()
    def _scores(self, queries: Tensor) -> Tensor:
        """(B, key heads, exact keys): the most attention that each got from afar, shared with its neighbours."""
        keys, bias, count = widened(self.held()[0]), self.bias(), queries.shape[2]
        with full_precision(keys):
            logits = widened(queries).unflatten(1, (keys.shape[1], -1)).flatten(2, 3) @ keys.mT * keys.shape[3] ** -0.5
        logits = (logits if bias is None else logits + bias[:, :, None]).unflatten(2, (-1, count))
        logits[..., -count:] += logits.new_full((count, count), -torch.inf).triu(1)
        # Every key is heeded by the queries just after it, and the first ones by all. That says nothing of later use.
        weights = logits.softmax(4).tril(self.length - count - self.layout.recent).amax((2, 3))
        padded = F.pad(weights[..., self.row_count + self.layout.first :], (self.layout.first, 0))
        padded, width = F.pad(padded, (SHARED_AFTER, SHARED_BEFORE)), SHARED_AFTER + 1 + SHARED_BEFORE
        scores = F.max_pool1d(padded, width, 1) + F.avg_pool1d(padded, width, 1)
        if self.scores is None:
            return scores
        since = scores.shape[2] - self.scores.shape[2]
        return scores.maximum(F.pad(self.scores * SCORE_DECAY**since, (0, since)))
