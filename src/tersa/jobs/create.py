"""`tersa.create_model`."""

from typing import Any

import timm
from torch import nn

from tersa.adapt.fetch import fetch_model
from tersa.adapt.from_cnn import PIXELS, import_network, is_cnn, untrained_spec
from tersa.adapt.imagenet import default_labels
from tersa.errors import TersaError
from tersa.models.attentions import builders, checked_mixing
from tersa.models.network_spec import NetworkSpec
from tersa.models.networks.base import Classifier, carry_over, network_attention
from tersa.models.sequence.spec import LANGUAGE_NAMES, MAX_PIXEL_SIDE, PIXEL_MODEL
from tersa.models.uniform import SIZES
from tersa.options import refuse_options


def create_model(
    name: str, *, num_classes: int | None = None, attention: str | None = None, pretrained: bool = False, **options: Any
) -> nn.Module:
    """One of our models, or a timm CNN. A new attention block at a CNN's end leaves the output as it was.

    UniForm with its own attention, "reuse" or "mha", is a timm model, and takes timm's `options`. A language model
    is a transformers model, whose `options` are fields of its config.
    """
    mixing: dict[str, Any] = {} if attention is None else {"attention": attention}
    if name in (*LANGUAGE_NAMES, PIXEL_MODEL) and pretrained:
        raise TersaError(f"{name} has no pretrained weights. Train it with `tersa train`, and load that folder.")
    if name in LANGUAGE_NAMES:
        from tersa.models.language.sizes import new_language_model  # transformers takes seconds to import

        refuse_options("a language model has a vocab_size", num_classes=num_classes)
        return new_language_model(name, **mixing, **options)
    if num_classes is not None and num_classes < 0:
        raise TersaError(f"num_classes must be 0 or more, not {num_classes}.")
    if name == PIXEL_MODEL:
        return _pixel_classifier(10 if num_classes is None else num_classes, **mixing, **options)
    attention = network_attention(attention, name.removeprefix("timm/").partition(".")[0])
    if name in SIZES and attention not in builders("block"):
        return timm.create_model(name, pretrained, num_classes=num_classes, attention=attention, **options)
    if options:
        raise TersaError(f"{', '.join(options)}: only UniForm with its own attention takes timm's options.")
    base, spec = None, None
    if not pretrained:
        spec = untrained_spec(name)
    elif is_cnn(module := fetch_model(name)):
        base = import_network(module)
        spec = base.spec
    if spec is None:
        raise TersaError(f"{name} is not a timm CNN or one of {', '.join(SIZES)}. For a ViT, see tersa.reduce_tokens.")
    spec = spec.model_copy(update={"attention": attention})
    if num_classes is not None and num_classes != len(spec.labels or ()):
        spec = spec.model_copy(update={"labels": default_labels(num_classes) if num_classes else None, "task": None})
    network = Classifier(spec)
    if base:
        carry_over(base, network)
    return network


def _pixel_classifier(classes: int, image_size: int = 32, **mixing: Any) -> Classifier:
    if not 1 <= image_size <= MAX_PIXEL_SIDE:
        raise TersaError(f"image_size must be from 1 to {MAX_PIXEL_SIDE}, not {image_size}.")
    labels, preprocess = default_labels(classes) if classes else None, PIXELS.at_size(image_size)
    return Classifier(
        NetworkSpec(backbone=PIXEL_MODEL, mixing=checked_mixing(mixing), preprocess=preprocess, labels=labels)
    )
