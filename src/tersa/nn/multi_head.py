"""Plain multi-head attention on the fused kernel: the baseline of every other layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.nn.maps import check_heads

# Up to this length, plain products train two to six times faster on a CPU than the fused kernel's backward pass.
PLAIN_TRAINING_LENGTH = 320


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attends over (B, heads, N, D). The mask is added to the logits or, if boolean, says which keys are seen."""
    if queries.requires_grad and queries.is_cpu and keys.shape[2] <= PLAIN_TRAINING_LENGTH:
        return attention_weights(queries, keys, mask) @ values
    return F.scaled_dot_product_attention(queries, keys, values, mask)


def mean_weights(queries: Tensor, keys: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns (B, keys): the attention map's mean over heads and queries."""
    return attention_weights(queries, keys, mask).mean((1, 2))


def attention_weights(queries: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    """Returns the whole attention map."""
    logits = (queries * queries.shape[-1] ** -0.5) @ keys.mT
    if mask is not None:
        logits = logits.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else logits + mask
    return logits.softmax(-1)


class MultiHeadAttention(nn.Module):
    """Takes maps (B, dim, H, W) or sequences (B, N, dim), and returns the same shape."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        check_heads(dim, num_heads)
        self.heads = num_heads
        self.qkv, self.output = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            return self._mixed(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])
        return self._mixed(x)

    def _mixed(self, x: Tensor) -> Tensor:
        return self.output(attend(*self._project(x)).transpose(1, 2).flatten(2))

    def received(self, x: Tensor) -> Tensor:
        """(B, H, W): the attention that each position of a map gets, as a mean over the queries."""
        queries, keys, _ = self._project(x.flatten(2).mT)
        return mean_weights(queries, keys).unflatten(1, x.shape[2:])

    def _project(self, tokens: Tensor) -> tuple[Tensor, ...]:
        return self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
