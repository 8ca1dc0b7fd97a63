"""An architecture by name, built as its library would build it for a checkpoint, with that checkpoint's weights."""

import re
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import nn

from tersa.adapt import from_timm, from_torchvision, from_transformers
from tersa.adapt.checkpoints import Checkpoint, aligned, loaded, rows_of
from tersa.adapt.detectors import torchvision as detectors
from tersa.adapt.hub import from_pretrained, without_hub_code
from tersa.errors import TersaError, first_line

TORCHVISION = "torchvision/"
TIMM_DATA = "input_size", "img_size", "mean", "std", "interpolation", "crop_pct", "crop_mode"  # among a script's flags
TIMM_LOADS = "pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"  # other files
WITH_AUXILIARY_HEADS = "googlenet", "inception_v3"


def of_timm(name: str, checkpoint: Checkpoint, image_size: int | None, config: dict[str, Any]) -> nn.Module:
    """Builds a timm model. A saved `config`, or the flags of timm's train.py, may state options and preprocessing."""
    name, arguments = _trained_name(name, checkpoint.arguments), checkpoint.arguments
    usual = from_timm.pretrained_config(name) or timm.models.PretrainedCfg()
    head, stem = (str(one[0] if isinstance(one, tuple) else one) for one in (usual.classifier, usual.first_conv))
    # A head that was replaced by a Dropout and a Linear has the Linear's place in its name.
    if rows_of(checkpoint.weights, f"{head}.1") and not rows_of(checkpoint.weights, f"{head}.0"):
        checkpoint.weights = {key.replace(f"{head}.1.", f"{head}."): x for key, x in checkpoint.weights.items()}
    channels = rows_of(checkpoint.weights, stem, 1) or 3
    data = {key: arguments[key] for key in TIMM_DATA if arguments.get(key)}
    if isinstance(data.get("input_size"), int):  # as DeiT's scripts have it
        data["img_size"] = data.pop("input_size")
    size = tuple(data.get("input_size", ())[1:]) or data.get("img_size") or image_size
    options: dict[str, Any] = {"img_size": size} if size and usual.fixed_input_size else {}
    options |= {"global_pool": arguments.get("gp"), "bn_eps": arguments.get("bn_eps")}
    options |= config.get("model_args", {}) | (arguments.get("model_kwargs") or {})
    options |= {"in_chans": channels, "num_classes": rows_of(checkpoint.weights, head) or 0}
    stated = config.get("pretrained_cfg", {}) | {key: config[key] for key in ("label_names",) if key in config}
    try:
        allowed = {key: value for key, value in options.items() if key not in TIMM_LOADS}
        module: Any = timm.create_model(name, pretrained_cfg_overlay=stated, **allowed)
        if data:
            module.pretrained_cfg |= timm.data.resolve_data_config(data | {"in_chans": channels}, model=module)
    except (TypeError, ValueError, AssertionError) as error:
        raise TersaError(
            f"timm cannot build {name} with the checkpoint's settings ({first_line(error)[:200]}). Build it in Python, "
            "and pass the module."
        ) from error
    module.pretrained_cfg["problem_type"] = config.get("problem_type")
    if not arguments.keys() >= {"mean", "std"}:
        checkpoint.assume_preprocessing_of(name)
    return loaded(module, checkpoint)


def _trained_name(name: str, arguments: dict[str, Any]) -> str:
    """Its tag sets the preprocessing."""
    if not (isinstance(trained := arguments.get("model"), str) and "gp" in arguments and timm.is_model(trained)):
        return name
    if trained.partition(".")[0] != name.partition(".")[0] or ("." in name and "." in trained and name != trained):
        raise TersaError(f"The checkpoint says that it was trained as {trained}, and not as {name}. Name that model.")
    return trained


def of_torchvision(name: str, checkpoint: Checkpoint, image_size: int | None) -> nn.Module:
    """Builds a torchvision model in its pretrained form, unless its training script's flags say otherwise."""
    if detectors.is_name(TORCHVISION + name):
        return detectors.built(name, checkpoint)
    if name in torchvision.models.list_models(torchvision.models.segmentation):
        return _segmenter(name, checkpoint)
    if name not in torchvision.models.list_models(torchvision.models):
        raise TersaError(
            f"torchvision has no classifier, segmenter or detector named {name}. See torchvision.models.list_models()."
        )
    arguments, options = checkpoint.arguments, dict[str, Any]()
    if name in WITH_AUXILIARY_HEADS:
        pretrained = arguments.get("weights", arguments.get("pretrained", True))
        options = {"aux_logits": False, "init_weights": False, "transform_input": bool(pretrained)}
    if name.startswith("vit_") and (side := arguments.get("val_crop_size") or image_size):
        options = {"image_size": side}
    module = torchvision.models.get_model(name, **options)
    head = [key for key, part in module.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)][-1]
    if (classes := rows_of(checkpoint.weights, head) or 1000) != 1000:
        module = torchvision.models.get_model(name, num_classes=classes, **options)
    # DenseNet's published files have names that PyTorch no longer allows.
    renamed = {re.sub(r"(denselayer\d+\.\w+)\.(\d)", r"\1\2", key): x for key, x in checkpoint.weights.items()}
    checkpoint.weights = renamed
    if arguments.keys() >= {"val_resize_size", "val_crop_size"}:
        sizes = arguments["val_resize_size"], arguments["val_crop_size"]
        module.stated_preprocess = from_torchvision.preprocessing(*sizes, arguments.get("interpolation", "bilinear"))
    return loaded(module, checkpoint)


def _segmenter(name: str, checkpoint: Checkpoint) -> nn.Module:
    """Its auxiliary head serves only training."""
    checkpoint.weights = {key: x for key, x in checkpoint.weights.items() if "aux_classifier." not in key}
    classes = rows_of(checkpoint.weights, "classifier.4") or rows_of(checkpoint.weights, "classifier.low_classifier")
    return loaded(torchvision.models.get_model(name, weights_backbone=None, num_classes=classes), checkpoint)


@without_hub_code()
def of_transformers(name: str, config: dict[str, Any], checkpoint: Checkpoint) -> nn.Module:
    """transformers loads them, as it knows the names that its earlier versions gave."""
    settings = from_pretrained(transformers.AutoConfig, name, trust_remote_code=False)
    classes = from_transformers.head_classes(checkpoint.weights)
    kind = from_transformers.model_class(name, config, classifies=bool(classes))
    if classes and classes != settings.num_labels:
        settings.num_labels = classes
    with torch.device("meta"):
        weights = aligned(checkpoint.weights, kind(settings).state_dict())
    module, loading = kind.from_pretrained(
        None,
        config=settings,
        state_dict=weights,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    checkpoint.check_fit(
        from_transformers.needed(module, list(loading["missing_keys"])),
        {key: weights.get(key, torch.empty(0, 0)) for key in loading["unexpected_keys"]},
        loading["mismatched_keys"],
    )
    checkpoint.assume_preprocessing_of(Path(name).name)
    module.config.name_or_path = name
    return module
