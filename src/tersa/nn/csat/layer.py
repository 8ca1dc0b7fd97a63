"""The layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.nn.causal import attend_to_rows
from tersa.nn.csat import DECODERS, PHIS, find_part
from tersa.nn.csat.memory import Layout, Memory
from tersa.nn.csat.phi import Moments, Rows, Sizes
from tersa.nn.csat.random import Random
from tersa.nn.maps import check_heads
from tersa.nn.state import Groups, Index, State
from tersa.nn.timm_protocol import apply_options, real_keys

STEPS, SPARSITY = 2, 0.01
CPU_QUERIES = 512  # at a time without gradients, so that the coefficients stay in the processor's cache


class CompressedSensingAttention(nn.Module):
    """softmax(Q (ΦK)ᵀ / √D) ΦV with `measurements` rows of Φ, then a sparse decoder. (B, N, dim) in and out.

    A `causal` layer sees the last `recent` to 2 × `recent` tokens exactly, and only older ones through Φ.
    It also takes the keywords of timm's `attn_layer`.
    """

    dropout: nn.Module

    def __init__(
        self,
        dim: int,
        num_heads: int,
        measurements: int = 64,
        causal: bool = False,
        *,
        phi: str = "gaussian",
        learned: bool = False,
        tied: bool = True,
        decoder: str | None = "lista",
        steps: int = STEPS,
        sparsity: float = SPARSITY,
        recent: int | None = None,
        learned_length: int = 1024,
        seed: int = 0,
        **timm_options: Any,
    ) -> None:
        super().__init__()
        check_heads(dim, num_heads)
        recent = measurements if recent is None else recent
        if min(measurements, recent, learned_length) < 1:
            raise TersaError("measurements, recent and learned_length must each be at least 1.")
        self.dim, self.heads, self.causal = dim, num_heads, causal
        self.layout = Layout(first=0, rows=measurements, block=recent, recent=recent)
        # With no bias on keys and values, Φ commutes with their projections.
        self.query = nn.Linear(dim, dim)
        self.key = nn.Linear(dim, dim, False)
        self.value = nn.Linear(dim, dim, False)
        self.output = nn.Linear(dim, dim)
        sizes = Sizes(num_heads, dim // num_heads, measurements, learned, tied, seed, learned_length)
        self.phi = find_part("phi", PHIS, phi)(sizes)
        build = find_part("decoder", DECODERS, decoder or "none")
        self.decoder = build and build(sizes.width, steps, sparsity)
        apply_options(self, **timm_options)

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        return_coefficients: bool = False,
        *,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Keys come from `context` if it is given. `mask`, (B, keys), is false or 0 at padding.

        The coefficients are (B, heads, N, 2 × dim / heads).
        """
        mask = real_keys(mask, attn_mask, is_causal, self.causal)
        self._check(x, context, mask, return_coefficients)
        if self.causal:
            blank = x.new_zeros(()).expand(*x.shape[:2], self.heads, self.dim // self.heads)
            output, coefficients = self._finish(
                Groups(partial(Memory, self.layout)).run(self._causally, [x], mask, blank)
            )
        else:
            rows = self._rows(x if context is None else context, mask, own_queries=context is None)
            if x.is_cpu and not (torch.is_grad_enabled() or return_coefficients):
                return torch.cat([self._across(block, rows)[0] for block in x.split(CPU_QUERIES, 1)], 1)
            output, coefficients = self._across(x, rows)
        return (output, coefficients.transpose(1, 2)) if return_coefficients else output

    def _causally(self, memory: Memory, x: Tensor) -> Tensor:
        queries, keys, values = (self._heads(project(x)) for project in (self.query, self.key, self.value))
        return memory.attend(queries, keys, values, self.phi)[0].transpose(1, 2)

    def _rows(self, source: Tensor, mask: Tensor | None, own_queries: bool) -> list[tuple[Index, Rows]]:
        if mask is None:
            return [(slice(None), self._compress(source, own_queries))]
        groups = Groups(State).split(mask, *source.shape[:2])
        return [(rows, self._compress(source[rows][:, columns], own_queries)) for rows, columns, _ in groups]

    def _compress(self, x: Tensor, own_queries: bool) -> Rows:
        count, tokens = self.layout.rows, x.shape[1]
        if isinstance(self.phi, Random):  # mixing first leaves m rows to project, not n
            mixed = self.phi.columns(count, 0, tokens, x) @ x[:, None] * tokens**-0.5
            return Rows(self._heads(self.key(mixed[:, 0])), self._heads(self.value(mixed[:, -1])), None, tokens)
        known = own_queries and self.phi.reads_queries
        queries = Moments().add(self._heads(self.query(x)), self.heads) if known else None
        return self.phi(None, self._heads(self.key(x)), self._heads(self.value(x)), count, queries)

    def _across(self, x: Tensor, groups: list[tuple[Index, Rows]]) -> tuple[Tensor, Tensor]:
        return self._finish(attend_by_group(self._heads(self.query(x)), groups).transpose(1, 2))

    def _finish(self, z: Tensor) -> tuple[Tensor, Tensor]:
        decoded, coefficients = self.decoder(z) if self.decoder else (z, z)
        return self.dropout(self.output(decoded.flatten(2))), coefficients

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def _check(self, x: Tensor, context: Tensor | None, mask: Tensor | None, coefficients: bool) -> None:
        source = x if context is None else context
        for one in x, source:
            if one.ndim != 3 or (one.shape[0], one.shape[2]) != (x.shape[0], self.dim) or not one.shape[1]:
                raise TersaError(
                    f"This layer takes (batch, tokens, {self.dim}) with a token or more, not {tuple(one.shape)}."
                )
        if mask is not None and mask.shape != source.shape[:2]:
            raise TersaError(f"The mask needs the shape {tuple(source.shape[:2])}, not {tuple(mask.shape)}.")
        if self.causal and context is not None:
            raise TersaError("A causal layer takes no context, as nothing orders it against the queries.")
        if coefficients and not self.decoder:
            raise TersaError("With no decoder there are no coefficients. Choose ista or lista.")


def attend_by_group(queries: Tensor, groups: list[tuple[Index, Rows]]) -> Tensor:
    """Attends from each group of the batch to its own rows. A sequence with none gets zeros."""
    answers = [(batch, attend_to_rows(queries[batch], rows.keys, rows.values, rows.bias)) for batch, rows in groups]
    if answers and isinstance(answers[0][0], slice):
        return answers[0][1]
    result = torch.zeros_like(queries)
    for batch, answer in answers:
        result[batch] = answer.to(result.dtype)
    return result
