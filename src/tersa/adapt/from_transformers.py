"""Loads and calls any image model of transformers."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from tersa.adapt.checkpoints import rows_of
from tersa.adapt.hub import from_pretrained, quietly
from tersa.adapt.imagenet import default_labels, in_order
from tersa.adapt.processors import pair
from tersa.adapt.source import Weights
from tersa.errors import TersaError, more_than_boxes
from tersa.progress import notice

# A checkpoint of one of these classes stands for its backbone.
HEADLESS = "ForMaskedImageModeling", "ForPreTraining", "Backbone"
WITH_BOXES_AND_MASKS = "DetrForSegmentation", "DetrForInstanceSegmentation"
UNREAD = r"^pooler\.|mask_token|num_batches_tracked"  # weights that no output of ours depends on
HEADS = "classifier", "classifier.1", "cls_classifier", "classifier.linear"


def model_class(name: str, config: dict[str, Any], classifies: bool = False) -> Any:
    """The class that saved it or, failing that, its family's backbone. With `classifies`, one that has a head."""
    family = config.get("model_type")
    saved = [kind for kind in config.get("architectures") or [] if not str(kind).endswith(HEADLESS)]
    if any(str(kind).endswith(WITH_BOXES_AND_MASKS) for kind in saved):
        raise more_than_boxes(name)
    if family in modeling_auto.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING_NAMES and not classifies:
        raise TersaError(f"{name} finds what a text describes, and Tersa gives a model only images.")
    if classifies and not any("For" in str(kind) for kind in saved):
        classifier = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.get(str(family))
        saved = [classifier[0] if isinstance(classifier, tuple) else classifier]
    usual = "TimmWrapperForImageClassification" if family == "timm_wrapper" else None
    for candidate in *saved, usual or modeling_auto.MODEL_MAPPING_NAMES.get(str(family)):
        kind = getattr(transformers, str(candidate), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            if not (reads_pixels(kind.forward) or hasattr(kind, "get_image_features")):
                raise TersaError(
                    f"{name} is a {family} model, which takes no images. `tersa list` shows what is supported."
                )
            return kind
    raise TersaError(
        f"{name} is a {family or 'nameless'} model, which transformers does not know. Tersa runs no remote code: load "
        "the model in Python, and pass the module."
    )


def fetch(name: str, config: dict[str, Any]) -> nn.Module:
    """Loads a checkpoint from the hub or a folder."""
    with quietly():
        module, missing = fetch_partly(name, config)
    if missing:
        raise TersaError(f"{name} has no weights for {missing[0]} and {len(missing) - 1} more. Save the whole model.")
    return module


def fetch_partly(
    name: str, config: dict[str, Any], classifies: bool = False, **options: Any
) -> tuple[nn.Module, list[str]]:
    """Loads a checkpoint, and also returns the names of the weights that it lacks."""
    kind = model_class(name, config, classifies)
    module, loading = from_pretrained(
        kind, name, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **options
    )
    if unused := sorted(key for key in loading["unexpected_keys"] if not re.search(UNREAD, key)):
        notice(f"Weights of {name} that go unused: {len(unused)}, such as {unused[0]}.")
    module.config.name_or_path = name  # with its revision, for the image processor
    return module, needed(module, [*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])])


def needed(module: Any, missing: list[str]) -> list[str]:
    """Returns those of the missing weights that the output depends on. It removes an untrained pooler."""
    if any(key.startswith("pooler.") for key in missing):
        module.pooler = None
    return sorted(key for key in missing if not re.search(UNREAD, key))


def head_classes(weights: Weights) -> int | None:
    """The outputs of a checkpoint's classifier, if it has one."""
    return next(filter(None, (rows_of(weights, head) for head in HEADS)), None)


def is_segmenter(module: nn.Module) -> bool:
    """Whether it is a semantic segmenter of transformers."""
    segments = any(kind.__name__.endswith("ForSemanticSegmentation") for kind in type(module).mro())
    return segments and hasattr(module, "config")


def vision_config(module: Any) -> Any:
    """Returns the config of the part that reads images."""
    return getattr(module.config, "vision_config", module.config)


def reads_pixels(function: Callable[..., Any]) -> bool:
    """Whether the function takes `pixel_values`."""
    return "pixel_values" in inspect.signature(function).parameters


def call(function: Any, module: Any, pixels: Tensor) -> Any:
    """The module or one of its methods, with whatever else it needs to see each image whole."""
    config, inputs = vision_config(module), dict[str, Any](pixel_values=pixels)
    accepted = inspect.signature(getattr(function, "forward", function)).parameters
    if "spatial_shapes" in accepted:  # NaFlex takes patches
        side = config.patch_size
        patches = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
        inputs["pixel_values"] = patches.flatten(3).flatten(1, 2)
        inputs["pixel_attention_mask"] = pixels.new_ones(inputs["pixel_values"].shape[:2], dtype=torch.int32)
        inputs["spatial_shapes"] = torch.tensor([patches.shape[1:3]] * len(pixels), device=pixels.device)
    if "noise" in accepted:  # by which MAE shuffles the patches
        count = (pixels.shape[2] // config.patch_size) * (pixels.shape[3] // config.patch_size)
        inputs["noise"] = torch.arange(count, device=pixels.device).expand(len(pixels), -1)
    if "interpolate_pos_encoding" in accepted and tuple(pixels.shape[2:]) != pair(getattr(config, "image_size", 0)):
        inputs["interpolate_pos_encoding"] = True
    return function(**inputs, return_dict=True)


def features(module: Any, pixels: Tensor) -> Tensor:
    """Returns its backbone's `last_hidden_state`."""
    backbone = getattr(module, "vision_model", None) or module.base_model
    return call(backbone if reads_pixels(backbone.forward) else module, module, pixels).last_hidden_state


def labels_of(config: Any, outputs: int) -> tuple[str, ...]:
    """Returns the config's own labels, or else the default ones."""
    labels = in_order(config.id2label)
    return labels if len(labels) == outputs and labels[0] != "LABEL_0" else default_labels(outputs)
