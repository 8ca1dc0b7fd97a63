"""PEFT adapters, merged into their base model."""

import copy
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from tersa.adapt.source import Weights
from tersa.errors import TersaError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # of the names in an adapter's file


def merged(module: nn.Module) -> nn.Module:
    """A copy with its adapters merged, if it is PEFT's."""
    if "peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel):
        return copy.deepcopy(module).merge_and_unload()
    return module


def with_adapter(name: str, folder: Path, fetch_base: Callable[[Any, Weights], tuple[Any, list[str]]]) -> nn.Module:
    """Loads an adapter and merges it. `fetch_base` gives a model with its classes, and the weights that it lacks."""
    try:
        import peft
    except ImportError as error:
        raise TersaError(f"{name} is a PEFT adapter. To read it, run: pip install 'tersa[peft]'") from error
    config: Any = peft.PeftConfig.from_pretrained(str(folder))
    saved = safetensors.torch.load_file(folder / ADAPTER_WEIGHTS)
    base, missing = fetch_base(config, {key.removeprefix(PREFIX): weight for key, weight in saved.items()})
    if lacking := [key for key in missing if PREFIX + key not in saved]:
        raise TersaError(
            f"Neither {name} nor its base model has weights for {lacking[0]}. Train the adapter with that layer in "
            "modules_to_save, or save the merged model."
        )
    names = _todays_names(saved, base)
    layers = {_layer(old): _layer(new) for old, new in names.items() if ".lora_" in old}
    if any(old != new for old, new in layers.items()):
        config.target_modules, config.layers_to_transform, config.layers_pattern = set(layers.values()), None, None
        config.rank_pattern, config.alpha_pattern = (
            _by_layer(x, layers) for x in (config.rank_pattern, config.alpha_pattern)
        )
    saved = {names[name]: weight for name, weight in saved.items()}
    config.task_type = None  # the wrappers for tasks are for text
    model = peft.get_peft_model(base, config)
    loading: Any = peft.set_peft_model_state_dict(model, saved)
    trained = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    unloaded = [key for key in loading.missing_keys if key.replace(".default", "") in trained]
    # With bias="all", PEFT saves a head's bias a second time, under a name that it never loads.
    unused = [key for key in loading.unexpected_keys if ".modules_to_save." not in key]
    if wrong := [*unused, *unloaded]:
        raise TersaError(
            f"{name} does not fit its base model at {wrong[0].removeprefix(PREFIX).replace('.default', '')}. Merge it "
            "with the versions of peft and transformers that trained it, and pass the saved folder."
        )
    return model.merge_and_unload().eval()


def _layer(name: str) -> str:
    return name.removeprefix(PREFIX).partition(".lora_")[0]


def _by_layer(pattern: dict[str, Any], layers: dict[str, str]) -> dict[str, Any]:
    """A pattern that was written for the layers' old names, for their new ones."""
    from peft.utils.other import get_pattern_key

    keys = {new: get_pattern_key(list(pattern), old) for old, new in layers.items()}
    return {re.escape(new): pattern[key] for new, key in keys.items() if key in pattern}


def _todays_names(saved: Weights, base: Any) -> dict[str, str]:
    """transformers 5 renamed many layers, and PEFT looks for its targets under their old names."""
    rules = [rule for rule in get_model_conversion_mapping(base) if isinstance(rule, WeightRenaming)]
    layers = {name for name, _ in base.named_modules()}

    def renamed(name: str) -> str:
        name = name.removeprefix(PREFIX)
        for rule in () if _layer(name) in layers else rules:
            name = rule.rename_source_key(name)[0]
        return PREFIX + name

    return {name: renamed(name) for name in saved}
