"""From a hub id, a timm name or a folder to a live module. No remote code is run, and no pickle is fetched."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
from huggingface_hub.errors import HFValidationError
from torch import nn

from tersa.adapt import architectures, from_timm, from_transformers
from tersa.adapt.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, with_adapter
from tersa.adapt.checkpoints import Checkpoint
from tersa.adapt.hub import download, quietly, refuse_checkpoints, without_prefix
from tersa.adapt.source import Weights, loading
from tersa.errors import TersaError

CHECKPOINTS = ".safetensors", ".pth", ".pt", ".bin", ".ckpt"
CURE = (
    "Tersa needs config.json and weights saved as safetensors; download or save the model again, or name another file "
    "of weights with --weights. For an ONNX model, pass its .onnx file."
)


def fetch_model(name: str) -> nn.Module:
    """Loads an image model from the hub or a folder, with any adapter merged in."""
    name = without_prefix(name)
    refuse_checkpoints(name)
    if not Path(name).is_dir():
        name = from_timm.hub_id(name) or name
    with loading(name, CURE):
        if is_adapter(name):
            _file(name, ADAPTER_WEIGHTS)
            return _adapted(name, _file(name, ADAPTER_CONFIG).parent)
        if _is_timm(config := _config(name)):
            return from_timm.fetch(_file(name, "model.safetensors").parent, config)
        return from_transformers.fetch(name, config)


def build_model(name: str, checkpoint: Checkpoint, image_size: int | None) -> nn.Module:
    """Builds the named architecture, with the checkpoint's weights."""
    if not Path(name := without_prefix(name)).is_dir():
        if name.startswith(architectures.TORCHVISION):
            return architectures.of_torchvision(name.removeprefix(architectures.TORCHVISION), checkpoint, image_size)
        if "/" not in (short := name.removeprefix("timm/")) and timm.is_model(short):
            return architectures.of_timm(short, checkpoint, image_size, {})
    with loading(name, CURE):
        if _is_timm(config := _config(name)):
            return architectures.of_timm(config["architecture"], checkpoint, image_size, config)
        with quietly():
            return architectures.of_transformers(name, config, checkpoint)


def is_adapter(name: str) -> bool:
    """Whether the folder or hub id holds a PEFT adapter."""
    with suppress(TersaError):
        return bool(_file(name, ADAPTER_CONFIG))
    return False


def _adapted(name: str, folder: Path) -> nn.Module:
    """Its own config.json may name the classes, and its own image processor comes before the base model's."""
    own: dict[str, Any] = {}
    with suppress(TersaError):
        own = _config(name)

    def base(adapter: Any, weights: Weights) -> tuple[nn.Module, list[str]]:
        if not (place := adapter.base_model_name_or_path):
            raise TersaError(f"{name} does not name its base model. Merge it in Python, and pass the module.")
        place += f"@{adapter.revision}" if adapter.revision else ""
        config, classes = _config(place), from_transformers.head_classes(weights)
        if stated := (adapter.auto_mapping or {}).get("base_model_class"):
            config["architectures"] = [stated]
        options = {key: own[key] for key in ("id2label", "problem_type") if key in own}
        if classes and len(options.get("id2label", ())) != classes:  # a head of its own has classes of its own
            options["id2label"] = {index: f"LABEL_{index}" for index in range(classes)}
        with quietly():
            return from_transformers.fetch_partly(place, config, bool(classes), ignore_mismatched_sizes=True, **options)

    module: Any = with_adapter(name, folder, base)
    with suppress(TersaError):
        module.config.name_or_path = str(_file(name, "preprocessor_config.json").parent)
    return module


def _is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config and config.get("model_type") != "timm_wrapper"


def _config(name: str) -> dict[str, Any]:
    return json.loads(_file(name, "config.json").read_text(encoding="utf-8-sig"))


def _file(name: str, filename: str) -> Path:
    if Path(name).is_dir():
        if not (Path(name) / filename).is_file():
            raise TersaError(f"{name} has no {filename}. Pass the folder that the model was saved to, as safetensors.")
        return Path(name) / filename
    if Path(name).exists():
        cure = f" Then add --weights {name}." if Path(name).suffix.lower() in CHECKPOINTS else ""
        raise TersaError(f"{name} is a file. Pass the model's folder, a Hugging Face id or a timm name.{cure}")
    try:
        return download(name, filename)
    except (HFValidationError, OSError) as error:
        raise TersaError(
            f"Could not find the model {name}: it is not a folder here or a timm name, and Hugging Face gave no "
            f"{filename} for it. Check the spelling and your connection; a private model needs `hf auth login`."
        ) from error
