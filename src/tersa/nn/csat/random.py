"""The paper's Φ: random matrices. Each entry is a hash of the seed and its place, so any length and device agree."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.nn.csat.phi import Moments, Phi, Rows, Sizes

WORD = 2**32 - 1


class Random(Phi):
    """Entries have variance 1 / n, so a row of n tokens is as large as one key."""

    is_random = True

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.matrices = 1 if sizes.tied else 2
        shape = self.matrices, sizes.measurements, sizes.learned_length
        self.correction = nn.Parameter(torch.zeros(shape)) if sizes.learned else None
        self._drawn = 0, torch.empty(0, 0, 0)  # the first column, and the entries from there

    def entries(self, seeds: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Draws entries of variance 1. The three arguments broadcast to (matrices, rows, columns)."""
        raise NotImplementedError

    def columns(self, count: int, start: int, stop: int, like: Tensor) -> Tensor:
        """(matrices, count, stop − start)."""
        # The last draw is kept, as it serves every shorter length too, and drawing takes longer than mixing.
        first, drawn = self._drawn
        if (drawn.shape[1], drawn.device) != (count, like.device) or start < first or stop > first + drawn.shape[2]:
            numbers = partial(torch.arange, device=like.device)
            with torch.inference_mode(False):
                seeds = _hashed(2 * self.sizes.seed + numbers(self.matrices))[:, None, None]
                drawn = self.entries(seeds, numbers(count)[:, None], numbers(start, stop))
            first, _ = self._drawn = start, drawn
        drawn = drawn[:, :, start - first : stop - first]
        if self.correction is not None:
            learned = self.correction[:, :count, start:stop]
            drawn = drawn + F.pad(learned, (0, stop - start - learned.shape[2]))
        return drawn.to(like.dtype)

    def forward(self, old: Rows | None, keys: Tensor, values: Tensor, count: int, queries: Moments | None) -> Rows:
        before = old.tokens if old else 0
        tokens = before + keys.shape[2]
        phi = self.columns(count, before, tokens, keys) * tokens**-0.5
        keys, values = phi[0] @ keys, phi[-1] @ values
        if old:
            share = (before / tokens) ** 0.5
            keys, values = keys + share * old.keys, values + share * old.values
        return Rows(keys, values, None, tokens)


class Gaussian(Random):
    def entries(self, seeds: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        bits = _hashed(_hashed(seeds + rows) + _hashed(columns)) >> 9  # as many as float32 holds with the half added
        return torch.special.ndtri((bits.float() + 0.5) / 2**23)


class Rademacher(Random):
    def entries(self, seeds: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        return _signs(_hashed(_hashed(seeds + rows) + _hashed(columns)))


class Hadamard(Random):
    """Random rows of Sylvester's matrix, with random signs on its columns.

    The rows differ in their lowest bits, so they are orthogonal at every power of two that is no less than their count.
    """

    def entries(self, seeds: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        shared = ((_hashed(seeds + rows) << len(rows).bit_length()) | rows) & columns
        for shift in 16, 8, 4, 2, 1:  # folds the parity into the lowest bit
            shared = shared ^ (shared >> shift)
        return _signs(shared ^ _hashed(seeds + _hashed(columns)))


def _hashed(x: Tensor) -> Tensor:
    """32 well-mixed bits. Saved models depend on these very constants."""
    x = (x + 0x9E3779B9) & WORD
    for _ in range(2):
        x = ((x >> 16) ^ x) * 0x45D9F3B & WORD
    return (x >> 16) ^ x


def _signs(bits: Tensor) -> Tensor:
    return 1 - 2 * (bits & 1).float()
