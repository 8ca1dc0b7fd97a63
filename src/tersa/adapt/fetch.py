"""From a hub id, a timm name or a folder to a live module. No pickle is loaded and no remote code is run."""

import json
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from torch import nn

from tersa.adapt import from_timm, from_transformers
from tersa.adapt.hub import download, refuse_checkpoints, without_prefix
from tersa.errors import TersaError, first_line


def fetch_model(name: str) -> nn.Module:
    refuse_checkpoints(name := without_prefix(name))
    if not Path(name).is_dir():
        name = from_timm.hub_id(name) or name
    try:
        config = json.loads(_file(name, "config.json").read_text(encoding="utf-8-sig"))
        if "architecture" not in config or config.get("model_type") == "timm_wrapper":
            return from_transformers.fetch(name, config)
        return from_timm.fetch(_file(name, "model.safetensors").parent, config)
    except TersaError:
        raise
    except (OSError, ValueError, RuntimeError, TypeError, KeyError, SafetensorError) as error:
        raise TersaError(
            f"Could not load {name}: {first_line(error).rstrip('.')}. Tersa needs config.json and weights saved "
            "as safetensors; download or save the model again."
        ) from error


def _file(name: str, filename: str) -> Path:
    if Path(name).is_dir():
        if not (Path(name) / filename).is_file():
            raise TersaError(f"{name} has no {filename}. Pass the folder that the model was saved to, as safetensors.")
        return Path(name) / filename
    if Path(name).exists():
        raise TersaError(f"{name} is a file. Pass the model's folder, a Hugging Face id or a timm name.")
    try:
        return download(name, filename)
    except (HFValidationError, OSError) as error:
        raise TersaError(
            f"Could not find the model {name}: it is not a folder here or a timm name, and Hugging Face gave no "
            f"{filename} for it. Check the spelling and your connection; a private model needs `hf auth login`."
        ) from error
