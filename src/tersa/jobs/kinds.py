"""Whether a model reads text or images, told without opening it, and without torch."""

import json
import os
from pathlib import Path

from tersa.adapt.hub import download
from tersa.deploy.folder import CONFIG, holds_text_model, is_saved
from tersa.models.sequence.spec import LANGUAGE_NAMES

LEGACY_HUB_NAMES = "gpt2", "distilgpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"  # with no owner, like timm's names


def reads_text(model: object) -> bool:
    """False if that is not known, so that the job for images says what is wrong."""
    if not isinstance(model, str | os.PathLike):
        return getattr(model, "main_input_name", None) == "input_ids" and hasattr(
            getattr(model, "config", None), "vocab_size"
        )
    name, path = os.fspath(model), Path(model)
    if is_saved(path):
        return holds_text_model(path)
    if not path.is_dir() and ("/" not in name or name.startswith("timm/")):
        return name in (*LANGUAGE_NAMES, *LEGACY_HUB_NAMES)
    try:
        config = path / CONFIG if path.is_dir() else download(name, CONFIG)
        return "vocab_size" in json.loads(config.read_bytes())
    except (OSError, ValueError, TypeError):
        return False
