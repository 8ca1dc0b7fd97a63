"""Loads and calls any model of timm, and reads what it says of its input and its labels."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from torch import Tensor, nn
from transformers import PreTrainedConfig

from tersa.adapt.imagenet import default_labels, in_order
from tersa.adapt.source import PROBLEM_TYPES, sharing_weights, unsupported
from tersa.adapt.usage import Usage
from tersa.errors import TersaError
from tersa.models.outputs import TaskName
from tersa.models.preprocess import Preprocess

VITS = timm.models.VisionTransformer, timm.models.Eva, timm.models.Beit, timm.models.NaFlexVit
VIT_MODULES = "vision_transformer", "deit", "eva", "beit", "naflexvit"
CLIP_WIDTHS = 512, 640, 768, 1024, 1280  # of the projections of timm's CLIP towers


def hub_id(name: str) -> str | None:
    """Where the weights of a timm name are, or None if it is not one."""
    if "/" in name or not timm.is_model(name):
        return None
    config = pretrained_config(name)
    if config is None or not config.hf_hub_id:
        raise TersaError(
            f"timm has no pretrained weights for {name} on the hub. Train it with `tersa train` and pass that folder "
            "or, in Python, pass the module itself."
        )
    return config.hf_hub_id


def pretrained_config(name: str) -> timm.models.PretrainedCfg | None:
    """Returns timm's settings for the weights of this name."""
    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise TersaError(f"{error} timm.list_pretrained() has the names that timm knows.") from error


def is_vit(architecture: str) -> bool:
    """Whether timm builds a plain vision transformer by this name."""
    return timm.models.is_model_in_modules(architecture, VIT_MODULES)


def labels_of(config: dict[str, Any], outputs: int) -> tuple[str, ...]:
    """Returns the config's own labels, or else the default ones."""
    return _own_labels(config, outputs) or default_labels(outputs)


def task_of(config: dict[str, Any]) -> TaskName | None:
    """Returns the task that the config states, if any."""
    return PROBLEM_TYPES.get(config.get("problem_type"))


def projects(config: dict[str, Any], outputs: int) -> bool:
    """A CLIP tower keeps its projection in the head, so it has outputs but no classes, until it is fine-tuned."""
    name = f"{config.get('architecture')}.{config.get('tag')}"
    untouched = "ft_" not in name and outputs in CLIP_WIDTHS and not (_own_labels(config, outputs) or task_of(config))
    return ("clip" in name or "pe_core" in name) and untouched


def _own_labels(config: dict[str, Any], outputs: int) -> tuple[str, ...]:
    """timm takes a list of names, or a table of them by index."""
    names = config.get("label_names") or []
    if isinstance(names, dict):
        names = in_order(names)
    return tuple(map(str, names)) if len(names) == outputs and names[0] != "LABEL_0" else ()


def fetch(folder: Path, config: dict[str, Any]) -> nn.Module:
    """Loads a folder with config.json and model.safetensors, which timm prefers to any pickle beside it."""
    module: Any = timm.create_model(f"local-dir:{folder}", pretrained=True)
    module.pretrained_cfg["problem_type"] = config.get("problem_type")
    return module


def out_of_wrapper(wrapper: Any) -> nn.Module:
    """transformers keeps the preprocessing and the labels in its own config, and leaves timm's at their defaults."""
    if not isinstance(config := getattr(wrapper, "config", None), PreTrainedConfig):  # the user's own wrapper
        return wrapper
    module = copy.copy(wrapper.timm_model)
    own = {"label_names": config.id2label, "problem_type": config.problem_type}
    module.pretrained_cfg = module.pretrained_cfg | (getattr(config, "pretrained_cfg", None) or {}) | own
    return module


def with_plain_head(module: Any) -> nn.Module:
    """People replace timm's classifier with a Linear, often after a Dropout, and timm's count of classes goes stale."""
    name = getattr(module, "pretrained_cfg", {}).get("classifier", "head")
    head: Any = dict(module.named_modules()).get(str(name))
    linear = head
    if type(head) is nn.Sequential:
        layers = [part for part in head if not isinstance(part, nn.Dropout | nn.Identity)]
        if [type(layer) for layer in layers] != [nn.Linear]:
            raise unsupported(f"A classifier of {', '.join(type(part).__name__ for part in head)}, not one Linear,")
        [linear] = layers
    if not isinstance(linear, nn.Linear) or (linear is head and linear.out_features == module.num_classes):
        return module
    module = sharing_weights(module)
    module.set_submodule(name, linear)
    module.num_classes = linear.out_features
    return module


def outputs(module: Any, pixels: Tensor) -> Tensor:
    """Runs the whole model."""
    return module(pixels)


def features(module: Any, pixels: Tensor) -> Tensor:
    """Runs the model without its head."""
    return module.forward_features(pixels)


def input_channels(module: Any) -> int:
    """Returns how many channels the model takes."""
    first = (part.in_channels for part in module.modules() if isinstance(part, nn.Conv2d))
    return getattr(module, "in_chans", None) or next(first, 3)


def built_size(module: Any) -> tuple[int, int] | None:
    """Returns the size that its patch embedding was made for."""
    size = getattr(getattr(module, "patch_embed", None), "img_size", None)
    return (size[0], size[1]) if isinstance(size, tuple | list) else None


def at_size(module: Any, size: tuple[int, int]) -> Any:
    """The module itself if it needs no change to take this size, and otherwise a copy."""
    if built_size(module) in (None, size) or getattr(module, "dynamic_img_size", False):
        return module
    if hasattr(module, "set_input_size"):
        module = copy.deepcopy(module)
        module.set_input_size(img_size=size)
    return module


def own_preprocessing(
    module: Any, usage: Usage
) -> tuple[Preprocess, Callable[[Image.Image], Any] | None, tuple[str, ...]]:
    """Returns the model's preprocessing, timm's own transform to check that against, and what was assumed."""
    if usage.preprocess:
        return usage.applied(usage.preprocess), None, ()
    data, channels, notes = resolve_model_data_config(module), input_channels(module), list[str]()
    size = (usage.image_size,) * 2 if usage.image_size else built_size(module) or data["input_size"][1:]
    data |= {"input_size": (channels, *size)}
    if not hasattr(module, "pretrained_cfg"):
        notes.append("The model has no pretrained_cfg, so timm's default preprocessing is assumed.")
    if np.size(data["mean"]) != channels:
        notes.append(
            f"The model takes {channels} channels, but states no mean and deviation for them, so those of RGB are "
            "averaged. If it was trained with others, pass --mean and --std."
        )
    own = preprocessing(data | ({"crop_mode": "squash"} if usage.letterbox or usage.resize else {}))
    preprocess = usage.applied(own := own.with_channels(channels))
    is_its_own = preprocess == own and not usage.has_geometry and np.size(data["mean"]) == channels == 3
    return preprocess, create_transform(**data) if is_its_own else None, tuple(notes)


def preprocessing(data: dict[str, Any]) -> Preprocess:
    """Turns timm's data config into our preprocessing."""
    crop = tuple(data["input_size"][1:])
    height, width = (math.floor(side / data["crop_pct"]) for side in crop)
    if data["crop_mode"] not in ("squash", "center"):
        raise TersaError(f"Tersa cannot reproduce timm's {data['crop_mode']!r} crop. Pass --resize or --letterbox.")
    squashes = data["crop_mode"] == "squash"
    return Preprocess(
        resize=(height, width) if squashes or height != width else height,
        keep_shape=not squashes and height != width,
        crop=crop,
        interpolation=data["interpolation"],
        mean=data["mean"],
        std=data["std"],
        crop_rounding="nearest",
        transparency="ignored",
    )
