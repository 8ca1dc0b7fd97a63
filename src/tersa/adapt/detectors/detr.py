"""transformers' DETR family: each query gives a box, as shares of the picture, and logits for its classes."""

from dataclasses import replace
from typing import Any

import transformers
from torch import Tensor, nn

from tersa.adapt import from_transformers, processors
from tersa.adapt.any_module import tried
from tersa.adapt.detectors.base import detector_spec
from tersa.adapt.importer import checked_preprocessing
from tersa.adapt.source import Original, sharing_weights
from tersa.adapt.usage import Usage
from tersa.errors import TersaError, more_than_boxes
from tersa.models.detections import best_pairs, best_rows, clipped, corners, picked
from tersa.models.network_spec import DETECTIONS


def is_name(name: object) -> bool:
    """Whether it is the name of such a class."""
    return str(name).endswith("ForObjectDetection")


def claims(module: nn.Module) -> bool:
    """Whether it is one."""
    return isinstance(module, transformers.PreTrainedModel) and any(is_name(one.__name__) for one in type(module).mro())


def describe(module: Any, usage: Usage) -> Original:
    """Its preprocessing is its image processor's."""
    preprocess, transform, notes = processors.own_preprocessing(module.config, usage)
    labels = from_transformers.labels_of(module.config, module.config.num_labels)
    spec = detector_spec(module, preprocess, labels)
    original = Original(
        library="transformers", module=module, spec=spec, forward=_forward, transform=transform, notes=notes
    )
    tried(module, _forward, checked_preprocessing(original)[:1])
    return original


def _forward(module: Any, pixels: Tensor) -> Tensor:
    outputs = module(pixel_values=pixels, return_dict=True)
    if "pred_masks" in outputs:
        raise more_than_boxes(type(module).__name__)
    if not {"logits", "pred_boxes"} <= outputs.keys():
        raise TersaError(f"{type(module).__name__} gives no `logits` and `pred_boxes`, so Tersa cannot read it.")
    has_no_object = outputs.logits.shape[2] > module.config.num_labels
    return query_rows(outputs.logits, outputs.pred_boxes, tuple(pixels.shape[2:]), has_no_object)


def query_rows(logits: Tensor, shares: Tensor, size: tuple[int, ...], has_no_object: bool) -> Tensor:
    """With a last logit for no object, a query has one class. Without it, each class has a chance of its own."""
    boxes = clipped(corners(shares) * shares.new_tensor(size[::-1] * 2), size)
    if has_no_object:
        return best_rows(boxes, *logits.softmax(-1)[..., :-1].max(-1))
    scores, queries, labels = best_pairs(logits.sigmoid(), min(logits.shape[1], DETECTIONS))
    return best_rows(picked(boxes, queries), scores, labels)


def decoder_layers(module: nn.Module) -> int:
    """It is 0 for any other model."""
    decoder = getattr(getattr(module, "model", None), "decoder", None) if claims(module) else None
    return len(getattr(decoder, "layers", ()))


def with_decoder_layers(original: Original, count: int) -> Original:
    """Each layer was trained to give boxes, so the first few can answer alone."""
    module: Any = sharing_weights(original.module)
    decoder = module.model.decoder
    decoder.layers = decoder.layers[:count]
    for name, value in {"num_layers": count, "eval_idx": count - 1}.items():  # as DAB-DETR and D-FINE know their last
        if hasattr(decoder, name):
            setattr(decoder, name, min(getattr(decoder, name), value))
    return replace(original, module=module)
