"""`tersa.create_model`."""

from typing import Any

import timm
from torch import nn

from tersa.adapt.fetch import fetch_model
from tersa.adapt.from_cnn import import_network, is_cnn, untrained_spec
from tersa.adapt.imagenet import default_labels
from tersa.errors import TersaError
from tersa.models.networks.attentions import BLOCKS, check_attention
from tersa.models.networks.base import Classifier, carry_over
from tersa.models.uniform import SIZES


def create_model(
    name: str, *, num_classes: int | None = None, attention: str | None = None, pretrained: bool = False, **options: Any
) -> nn.Module:
    """UniForm, or a timm CNN. A new attention block at its end leaves the output as it was.

    UniForm with its own attention, "reuse" or "mha", is a timm model, and takes timm's `options`.
    """
    check_attention(attention)
    if num_classes is not None and num_classes < 0:
        raise TersaError(f"num_classes must be 0 or more, not {num_classes}.")
    if name in SIZES and attention not in BLOCKS:
        own = "reuse" if attention == "none" else attention
        return timm.create_model(name, pretrained, num_classes=num_classes, attention=own, **options)
    if options:
        raise TersaError(f"{', '.join(options)}: only UniForm with its own attention takes timm's options.")
    base, spec = None, None
    if not pretrained:
        spec = untrained_spec(name)
    elif is_cnn(module := fetch_model(name, cnn=True)):
        base = import_network(module)
        spec = base.spec
    if spec is None:
        raise TersaError(f"{name} is not a timm CNN or one of {', '.join(SIZES)}. For a ViT, see tersa.reduce_tokens.")
    spec = spec.model_copy(update={"attention": None if attention == "none" else attention})
    if num_classes is not None and num_classes != len(spec.labels or ()):
        spec = spec.model_copy(update={"labels": default_labels(num_classes) if num_classes else None})
    network = Classifier(spec)
    if base:
        carry_over(base, network)
    return network
