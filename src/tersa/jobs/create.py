"""`tersa.create_model`."""

from typing import Any

import timm
from torch import nn

from tersa.adapt.fetch import fetch_model
from tersa.adapt.from_cnn import PIXELS, import_network, is_cnn, untrained_spec
from tersa.adapt.from_timm import is_vit
from tersa.adapt.imagenet import default_labels
from tersa.adapt.importer import import_vit
from tersa.errors import TersaError
from tersa.kinds import resolve
from tersa.models.attentions import builders, checked_mixing
from tersa.models.network_spec import NetworkSpec
from tersa.models.networks.base import Classifier, carry_over, network_attention
from tersa.models.rebuild import at_image_size, rebuilt
from tersa.models.sequence.spec import LANGUAGE_NAMES, MAX_PIXEL_SIDE, PIXEL_MODEL
from tersa.models.swapped import check_unreduced, weights_note, with_attention
from tersa.models.uniform import SIZES
from tersa.models.vit import ViT
from tersa.options import refuse_options
from tersa.progress import caution


def create_model(
    name: str, *, num_classes: int | None = None, attention: str | None = None, pretrained: bool = False, **options: Any
) -> nn.Module:
    """One of our models, or a timm CNN or ViT. A new attention block at a CNN's end leaves the output as it was.

    In a ViT, `attention` takes the place of each block's own, and has yet to be trained.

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
    architecture = name.removeprefix("timm/").partition(".")[0]
    if is_vit(architecture) if timm.is_model(architecture) else not (pretrained and resolve(name).can_detect):
        return _vit(name, num_classes, pretrained, **mixing, **options)
    attention = network_attention(attention, architecture)
    if name in SIZES and attention in (None, *builders("uniform")):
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
        raise TersaError(f"{name} is neither a CNN nor a plain ViT. Choose one that is, or one of {', '.join(SIZES)}.")
    spec = spec.model_copy(update={"attention": attention})
    if num_classes is not None and num_classes != len(spec.labels or ()):
        spec = spec.model_copy(update={"labels": default_labels(num_classes) if num_classes else None, "task": None})
    network = Classifier(spec)
    if base:
        carry_over(base, network)
    return network


def _vit(name: str, classes: int | None, pretrained: bool, image_size: int | None = None, **mixing: Any) -> ViT:
    short = name.removeprefix("timm/")
    if not (pretrained or timm.is_model(short)):
        raise TersaError(f"timm has no model named {name}. For a Hugging Face id or a folder, pass pretrained=True.")
    source = resolve(name if pretrained else timm.create_model(short).eval()).source()
    base = import_vit(source)
    spec = at_image_size(base.spec, image_size) if image_size else base.spec
    arch = with_attention(spec.architecture, mixing)
    if classes is not None and classes != len(spec.labels or ()):
        arch = arch.model_copy(update={"outputs": classes or None})
        spec = spec.model_copy(update={"labels": default_labels(classes) if classes else None, "task": None})
    if spec.reduction.schedule or spec.clca:
        check_unreduced(arch)
    model, fresh = rebuilt(
        base, spec.model_copy(update={"architecture": arch, "fitted": spec.fitted or bool(arch.mixing)})
    )
    for note in (*source.notes, weights_note(model, fresh)) if pretrained and fresh else source.notes:
        caution(note)
    return model


def _pixel_classifier(classes: int, image_size: int = 32, **mixing: Any) -> Classifier:
    if not 1 <= image_size <= MAX_PIXEL_SIDE:
        raise TersaError(f"image_size must be from 1 to {MAX_PIXEL_SIDE}, not {image_size}.")
    labels, preprocess = default_labels(classes) if classes else None, PIXELS.at_size(image_size)
    return Classifier(
        NetworkSpec(backbone=PIXEL_MODEL, mixing=checked_mixing(mixing), preprocess=preprocess, labels=labels)
    )
