"""An architecture by name, with the classes and the channels of a checkpoint, and that checkpoint's weights."""

from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import nn

from tersa.adapt import from_timm, from_transformers
from tersa.adapt.checkpoints import aligned, check_fit, loaded, rows_of
from tersa.adapt.hub import from_pretrained
from tersa.adapt.source import Weights
from tersa.errors import TersaError

TORCHVISION = "torchvision/"


def of_timm(name: str, weights: Weights, image_size: int | None, config: dict[str, Any]) -> nn.Module:
    """`config` is a saved model's, which may state options and preprocessing."""
    usual = from_timm.pretrained_config(name) or timm.models.PretrainedCfg()
    head, stem = (str(one[0] if isinstance(one, tuple) else one) for one in (usual.classifier, usual.first_conv))
    options = config.get("model_args", {}) | {"in_chans": rows_of(weights, stem, 1) or 3}
    # A head that was replaced by a Dropout and a Linear has the Linear's place in its name.
    if rows_of(weights, f"{head}.1") and not rows_of(weights, f"{head}.0"):
        weights = {key.replace(f"{head}.1.", f"{head}."): weight for key, weight in weights.items()}
    if image_size and usual.fixed_input_size:
        options["img_size"] = image_size
    stated = {key: config[key] for key in ("label_names",) if key in config}
    module: Any = timm.create_model(
        name,
        num_classes=rows_of(weights, head) or 0,
        pretrained_cfg_overlay=config.get("pretrained_cfg", {}) | stated,
        **options,
    )
    module.pretrained_cfg["problem_type"] = config.get("problem_type")
    return loaded(module, weights)


def of_torchvision(name: str, weights: Weights) -> nn.Module:
    if name not in torchvision.models.list_models(torchvision.models):
        raise TersaError(f"torchvision has no classifier named {name}. See torchvision.models.list_models().")
    module = torchvision.models.get_model(name)
    head = [key for key, part in module.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)][-1]
    if (classes := rows_of(weights, head) or 1000) != 1000:
        module = torchvision.models.get_model(name, num_classes=classes)
    return loaded(module, weights)


def of_transformers(name: str, config: dict[str, Any], weights: Weights) -> nn.Module:
    """transformers loads them, as it knows the names that its earlier versions gave."""
    settings = from_pretrained(transformers.AutoConfig, name, trust_remote_code=False)
    classes = from_transformers.head_classes(weights)
    kind = from_transformers.model_class(name, config, classifies=bool(classes))
    if classes and classes != settings.num_labels:
        settings.num_labels = classes
    with torch.device("meta"):
        weights = aligned(weights, kind(settings).state_dict())
    module, loading = kind.from_pretrained(
        None,
        config=settings,
        state_dict=weights,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    check_fit(
        from_transformers.needed(module, list(loading["missing_keys"])),
        loading["unexpected_keys"],
        loading["mismatched_keys"],
    )
    module.config.name_or_path = name
    return module
