"""Operation counts."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from tersa.models.spec import Spec
from tersa.models.vit import ViT


def count_gmacs(spec: Spec) -> float:
    """Billions of multiply-adds per image, the reducer's included. One of them is two FLOPs."""
    # On the meta device nothing is computed, and attention is plain products, which the counter knows.
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        ViT(spec).eval().requires_grad_(False)(torch.empty(1, 3, *spec.architecture.image_size))
    return counter.get_total_flops() / 2e9


def count_parameters(spec: Spec) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in ViT(spec).parameters())
