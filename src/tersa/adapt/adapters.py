"""PEFT adapters, merged into their base model."""

import copy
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
    """`fetch_base` gives a model with the adapter's number of classes, and the weights that it could not load."""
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
    if (renamed := _in_todays_names(saved, base)).keys() != saved.keys():
        adapted = {name.removeprefix(PREFIX).partition(".lora_")[0] for name in renamed if ".lora_" in name}
        saved, config.target_modules = renamed, adapted
    config.task_type = None  # the wrappers for tasks are for text
    model = peft.get_peft_model(base, config)
    loading: Any = peft.set_peft_model_state_dict(model, saved)
    trained = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    unloaded = [key for key in loading.missing_keys if key.replace(".default", "") in trained]
    if wrong := [*loading.unexpected_keys, *unloaded]:
        raise TersaError(
            f"{name} does not fit its base model at {wrong[0].removeprefix(PREFIX).replace('.default', '')}. Merge it "
            "with the versions of peft and transformers that trained it, and pass the saved folder."
        )
    return model.merge_and_unload().eval()


def _in_todays_names(saved: Weights, base: Any) -> Weights:
    """transformers 5 renamed many layers, and PEFT looks for its targets under their old names."""
    rules = [rule for rule in get_model_conversion_mapping(base) if isinstance(rule, WeightRenaming)]
    layers = {name for name, _ in base.named_modules()}

    def renamed(name: str) -> str:
        name = name.removeprefix(PREFIX)
        for rule in () if name.partition(".lora_")[0] in layers else rules:
            name = rule.rename_source_key(name)[0]
        return PREFIX + name

    return {renamed(name): weight for name, weight in saved.items()}
