"""One pre-norm layer: attention, then SwiGLU."""

from typing import Any, Generic, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn

from tersa.models.sequence.attentions import Attention, last
from tersa.models.sequence.parts import Linear

Mixer = TypeVar("Mixer", bound=Attention)

NORM_EPSILON = 1e-6


class Layer(nn.Module, Generic[Mixer]):
    def __init__(self, attention: Mixer, width: int, inner: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(width, NORM_EPSILON), attention
        self.mlp_norm = nn.RMSNorm(width, NORM_EPSILON)
        self.expand = Linear(width, 2 * inner)
        self.contract = Linear(inner, width)
        self.dropout = dropout

    def forward(self, x: Tensor, rope: Tensor, state: Any = None, keep: int | None = None) -> Tensor:
        """Runs the layer. With `keep`, only so many of the last tokens go on, and the others join the state."""
        keep = x.shape[1] if keep is None else keep
        return self.finish(last(x, keep), self.attention(self.attention_norm(x), rope, state, keep))

    def finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self._dropped(mixed)
        gate, signal = self.expand(self.mlp_norm(x)).chunk(2, -1)
        return x + self._dropped(self.contract(F.silu(gate) * signal))

    def _dropped(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.training and self.dropout else x
