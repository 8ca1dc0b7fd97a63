"""The Φ that a pretrained layer understands: each row is a mean of real keys, with log(size) on its logit."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.nn.csat.phi import Moments, Phi, Rows, Sizes, rows_at
from tersa.nn.precision import full_precision, widened

MERGED_SHARE = 4  # at most one token per this many rows joins at a time; more would chain far keys together
# How much a row's size, mean logit and the spread of its logit count in its weight. Tuned on distilgpt2 and SmolLM2.
SIZE_POWER, MEAN_POWER, SPREAD_POWER = 0.7, 0.4, 0.6
CENTRES_PER_ROW, KEYS_AT_ONCE = 3, 2048  # for a whole prompt
LIGHTEST = -40  # the logarithm of a weight, below the heaviest


class Means(Phi):
    """If the queries' mean μ is known, a key weighs exp(μ · k), and the bias makes its row exact for that query.

    With μ = 0 these are plain means and log(size). What learns is μ's gain and offset, and the gain of log(size).
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        if not sizes.tied:
            raise TersaError("Means take keys and values from the same tokens. Leave tied out, or choose a random Φ.")
        if sizes.learned:
            self.offset = nn.Parameter(torch.zeros(sizes.heads, sizes.width))
            self.gains = nn.Parameter(torch.ones(2, sizes.heads, 1))

    def merged(self, rows: Rows, slots: Tensor, count: int, mean: Tensor | float = 0.0) -> Rows:
        """Merges rows into `count`. `slots`, (B, heads, rows), says where each goes."""
        keys = widened(rows.keys)
        values = widened(rows.values)
        bias = _bias(rows)
        size_gain = 1.0
        if self.sizes.learned:
            mean, size_gain = mean * self.gains[0] + self.offset, self.gains[1]  # type: ignore[assignment]
        logits = bias + (keys * mean[..., None, :]).sum(3) if isinstance(mean, Tensor) else bias

        def summed(x: Tensor) -> Tensor:
            index = slots if x.ndim == 3 else slots[..., None].expand_as(x)
            return x.new_zeros(*x.shape[:2], count, *x.shape[3:]).scatter_add_(2, index, x)

        peaks = bias.new_zeros(*bias.shape[:2], count).scatter_reduce(
            2, slots, logits.detach(), "amax", include_self=False
        )
        logits = logits - peaks.gather(2, slots)
        log_shares = logits - summed(logits.exp()).log().gather(2, slots)
        shares = log_shares.exp()
        keys, values = (summed(shares[..., None] * x).to(rows.keys.dtype) for x in (keys, values))
        return Rows(keys, values, summed(shares * (bias - size_gain * log_shares)), rows.tokens)


def _bias(rows: Rows) -> Tensor:
    return widened(rows.keys.new_zeros(rows.keys.shape[:3])) if rows.bias is None else rows.bias


class Segments(Means):
    """Runs of neighbours, of equal length at first. As tokens arrive, the shortest two neighbours join."""

    def forward(self, old: Rows | None, keys: Tensor, values: Tensor, count: int, queries: Moments | None) -> Rows:
        rows = old.extended(keys, values) if old else Rows(keys, values, None, keys.shape[2])
        if (entries := rows.keys.shape[2]) <= count:
            return rows
        if old is None:
            edges = (entries * row // count for row in range(count + 1))
            spans = lengths = [stop - start for start, stop in pairwise(edges)]
        else:
            spans, lengths = [1] * entries, [*(old.lengths or [1] * old.keys.shape[2]), *[1] * keys.shape[2]]
            while len(spans) > count:
                sums = [left + right for left, right in pairwise(lengths)]
                place = sums.index(min(sums))
                for sizes in spans, lengths:
                    sizes[place] += sizes.pop(place + 1)
        slots = torch.tensor([row for row, span in enumerate(spans) for _ in range(span)], device=keys.device)
        merged = self.merged(rows, slots.expand(rows.keys.shape[:3]), count)
        merged.lengths = tuple(lengths)
        return merged


class Clusters(Means):
    """Ward's rule, a few tokens at a time.

    Given the queries, two keys are near if those give them like logits, and a row weighs more the more they heed it.
    """

    reads_queries = True

    def forward(self, old: Rows | None, keys: Tensor, values: Tensor, count: int, queries: Moments | None) -> Rows:
        mean, covariance = queries.mean_and_covariance() if queries else (0.0, None)
        first, step = 0 if old else min(count, keys.shape[2]), max(count // MERGED_SHARE, 1)
        rows = old or Rows(keys[:, :, :first], values[:, :, :first], None, first)
        for start in range(first, keys.shape[2], step):
            rows = rows.extended(keys[:, :, start : start + step], values[:, :, start : start + step])
            if rows.keys.shape[2] > count:
                with torch.no_grad(), full_precision(keys):
                    slots = _slots(widened(rows.keys), _bias(rows), count, mean, covariance)
                rows = self.merged(rows, slots, count, mean)
        return rows

    def at_once(self, old: Rows | None, keys: Tensor, values: Tensor, count: int, queries: Moments | None) -> Rows:
        """The heaviest keys take in their nearest ones, and Ward's rule merges only those few."""
        mean, covariance = queries.mean_and_covariance() if queries else (0.0, None)
        rows = old.extended(keys, values) if old else Rows(keys, values, None, keys.shape[2])
        while (entries := rows.keys.shape[2]) > count:
            many = entries > CENTRES_PER_ROW * count
            left = CENTRES_PER_ROW * count if many else max(entries - max(entries // MERGED_SHARE, 1), count)
            with torch.no_grad(), full_precision(keys):
                slots = (_nearest_slots if many else _slots)(widened(rows.keys), _bias(rows), left, mean, covariance)
            rows = self.merged(rows, slots, left, mean)
        return rows


def _weighed(keys: Tensor, bias: Tensor, mean: Tensor | float, covariance: Tensor | None) -> list[Tensor]:
    """The centred keys k, then Σk, kᵀΣk and the logarithms of their weights."""
    keys = keys - keys.mean(2, keepdim=True)
    seen = keys if covariance is None else keys @ covariance
    norms, weights = (seen * keys).sum(3), bias
    if isinstance(mean, Tensor):
        logits, spreads = (keys * mean[..., None, :]).sum(3), norms.clamp_min(0).sqrt()
        weights = SIZE_POWER * bias + MEAN_POWER * logits + SPREAD_POWER * spreads
    return [keys, seen, norms, weights]


def _nearest_slots(keys: Tensor, bias: Tensor, count: int, mean: Tensor | float, covariance: Tensor | None) -> Tensor:
    """Each row joins the nearest of the `count` heaviest."""
    keys, seen, norms, weights = _weighed(keys, bias, mean, covariance)
    heaviest = weights.topk(count).indices
    centres, offsets = -2 * rows_at(keys, heaviest).mT, norms.gather(2, heaviest)[:, :, None]
    slots = torch.cat([(part @ centres).add_(offsets).min(3).indices for part in seen.split(KEYS_AT_ONCE, 2)], 2)
    return slots.scatter_(2, heaviest, torch.arange(count, device=keys.device).expand_as(heaviest))


def _slots(keys: Tensor, bias: Tensor, count: int, mean: Tensor | float, covariance: Tensor | None) -> Tensor:
    """Each row finds its cheapest partner among the heavier ones, and the cheapest of those links are made."""
    keys, seen, norms, weights = _weighed(keys, bias, mean, covariance)
    entries = keys.shape[2]
    # The exporter knows no stable sort, but ONNX's TopK is one.
    weights, order = (
        weights.topk(entries) if torch.compiler.is_exporting() else weights.sort(descending=True, stable=True)
    )
    keys, seen, norms = (rows_at(x, order) for x in (keys, seen, norms[..., None]))
    lightness = (weights[..., :1] - weights).clamp_max(-LIGHTEST).exp()[..., None]
    costs = (-2 * seen @ keys.mT).add_(norms).add_(norms.mT).div_(lightness + lightness.mT)
    costs += costs.new_full((entries, entries), torch.inf).triu()
    leaving = costs.amin(3).topk(entries - count, largest=False).indices
    own = torch.arange(entries, device=keys.device).expand_as(order)
    partners = own.scatter(2, leaving, rows_at(costs, leaving).argmin(3))
    for _ in range((entries - count).bit_length()):  # a partner may be leaving too
        partners = partners.gather(2, partners)
    slots = ((partners == own).cumsum(2) - 1).gather(2, partners)
    return torch.empty_like(slots).scatter_(2, order, slots).clamp_(0, count - 1)  # NaN keys link to nothing
