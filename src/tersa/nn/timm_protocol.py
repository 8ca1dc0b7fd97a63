"""How timm builds and calls a block's attention, so that our layers can stand in its place."""

from typing import Any

import torch
from torch import Tensor, nn

from tersa.errors import TersaError

HIDDEN = -1e4  # an additive mask hides a key with this, or less


def apply_options(
    layer: nn.Module,
    *,
    qkv_bias: bool = False,
    proj_bias: bool = True,
    norm_layer: Any = None,
    qk_norm: bool = False,
    scale_norm: bool = False,
    attn_drop: float = 0.0,
    proj_drop: float = 0.0,
    device: Any = None,
    dtype: Any = None,
) -> None:
    """Moves the layer to its device, and gives it a `dropout` for its output. Its biases and norms stay its own."""
    for name, given in {"qk_norm": qk_norm, "scale_norm": scale_norm, "attn_drop": attn_drop}.items():
        if given:
            raise TersaError(f"{type(layer).__name__} has no {name}. Build the model without it.")
    layer.dropout = nn.Dropout(proj_drop)
    layer.to(device=device, dtype=dtype)


def real_keys(mask: Tensor | None, attn_mask: Tensor | None, is_causal: bool, causal: bool) -> Tensor | None:
    """Returns (B, keys), false at padding, from our `mask` or from timm's `attn_mask`."""
    if is_causal and not causal:
        raise TersaError("This layer sees later tokens. For is_causal=True, build it with causal=True.")
    if attn_mask is None:
        return None if mask is None else mask.bool()
    if mask is not None:
        raise TersaError("Give mask or attn_mask, not both.")
    refusal = TersaError(
        "This layer's attn_mask can only hide padding, as (batch, 1, 1, keys) or (batch, 1, keys, keys). "
        "For a mask of shape (batch, keys), write mask=."
    )
    if attn_mask.ndim != 4:
        raise refusal
    seen = attn_mask == 0 if attn_mask.is_floating_point() else attn_mask.bool()
    if attn_mask.is_floating_point() and not (seen | (attn_mask <= HIDDEN)).all():
        raise refusal
    real = seen.any(1).any(1)
    # What a padded query sees does not matter.
    ignored = ~real[:, None, :, None] if seen.shape[2] == seen.shape[3] else torch.zeros_like(seen)
    if not ((seen == real[:, None, None]) | ignored).all():
        raise refusal
    return real
