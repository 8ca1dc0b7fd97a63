"""Exact causal attention for queries that come after cached keys."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.nn.multi_head import attend

MASKED_QUERIES = 1024  # at a time, so that a mask grows with the keys alone
WITH_LOG_SUMS = "_scaled_dot_product_flash_attention_for_cpu"  # private, so a release of torch may lack it


def attend_causally(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """Attends causally. Each is (B, heads, N, D), the queries are the last keys', and keys may have fewer heads.

    `bias`, (B, key heads, keys), is added to the logits.
    """
    count, past = queries.shape[2], keys.shape[2] - queries.shape[2]
    if count <= 1:
        return attend_to_rows(queries, keys, values, bias)
    trains_on_cpu = queries.is_cpu and torch.is_grad_enabled()
    if bias is None and not past and not (trains_on_cpu and count <= MASKED_QUERIES):
        return F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    if (
        bias is None
        and queries.is_cpu
        and not trains_on_cpu
        and queries.shape[1] == keys.shape[1]
        and hasattr(torch.ops.aten, WITH_LOG_SUMS)
    ):
        return _in_two_parts(queries, keys, values, past)
    blocks = []
    for block in queries.split(MASKED_QUERIES, 2):
        end = past + block.shape[2]
        mask = block.new_full((block.shape[2], end), -torch.inf).triu(past + 1)
        mask = mask.repeat(queries.shape[1] // keys.shape[1], 1)
        mask = mask if bias is None else mask + bias[:, :, None, :end].to(mask.dtype)
        blocks.append(_grouped(block, keys[:, :, :end], values[:, :, :end], mask))
        past = end
    return torch.cat(blocks, 2)


def attend_to_rows(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """Attends with every key seen by every query. The keys may have fewer heads."""
    return _grouped(queries, keys, values, None if bias is None else bias[:, :, None].to(queries.dtype))


def _grouped(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Heads that share keys become more queries of one head, so the keys are read once."""
    if queries.shape[1] == keys.shape[1]:
        return attend(queries, keys, values, mask)
    stacked = queries.reshape(*keys.shape[:2], queries.shape[1] // keys.shape[1] * queries.shape[2], queries.shape[3])
    return attend(stacked, keys, values, mask).reshape(queries.shape)


def _in_two_parts(queries: Tensor, keys: Tensor, values: Tensor, past: int) -> Tensor:
    """The past needs no mask, and one would slow the CPU's kernel by a sixth. Log-sums join the two softmaxes."""
    kernel = getattr(torch.ops.aten, WITH_LOG_SUMS)
    old, old_mass = kernel(queries, keys[:, :, :past], values[:, :, :past])
    new, new_mass = kernel(queries, keys[:, :, past:], values[:, :, past:], is_causal=True)
    return old.lerp_(new, (new_mass - old_mass).sigmoid()[..., None].to(new.dtype))
