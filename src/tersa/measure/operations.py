"""Operation counts."""

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tersa.models.any_spec import AnySpec
from tersa.models.build import AnyModel, new_network
from tersa.models.network_spec import NetworkSpec
from tersa.models.spec import Spec
from tersa.models.traced_spec import TracedSpec
from tersa.models.vit import ViT


def count_gmacs(spec: AnySpec) -> float:
    """Billions of multiply-adds per image, the reducer's included and a draft's left out. One of them is two FLOPs."""
    if isinstance(spec, TracedSpec):
        return spec.gmacs
    model = _blank(spec)
    return gmacs_of(model, next(model.parameters()).new_zeros(1, *model.preprocess.shape))


def gmacs_of(module: nn.Module, x: Tensor) -> float:
    """Counts a module's billions of multiply-adds on this input."""
    # The counter knows attention as plain products, and no product that is made in place, as some are under no_grad.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module.eval().requires_grad_(False)(x)
    return counter.get_total_flops() / 2e9


def count_parameters(spec: AnySpec) -> int:
    """Counts the parameters of the model that a spec describes."""
    if isinstance(spec, TracedSpec):
        return spec.parameters
    return sum(parameter.numel() for parameter in _blank(spec).parameters())


def _blank(spec: Spec | NetworkSpec) -> AnyModel:
    """A ViT counts without what a wrapper does around it."""
    if isinstance(spec, NetworkSpec) and not spec.mixing:
        return new_network(spec)  # a detector's work depends on values, which the meta device lacks
    if isinstance(spec, Spec):
        return ViT.blank(spec.without_wrapper())
    with torch.device("meta"):
        return new_network(spec)
