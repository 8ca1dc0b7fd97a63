"""Where a model's files are. The hub is asked once whether it answers, as offline its client retries every file."""

import time
from functools import lru_cache
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from tersa.errors import TersaError


def refuse_checkpoints(name: str) -> None:
    """For the folder of transformers' Trainer. Which one is meant, the last or the best, is the user's choice."""
    if not Path(name, "config.json").exists() and (found := list(Path(name).glob("checkpoint-*/config.json"))):
        last = max((config.parent for config in found), key=lambda folder: (len(folder.name), folder.name))
        raise TersaError(f"{name} holds checkpoints, but no final model. Pass one of them; the last is {last}.")


def download(name: str, filename: str) -> Path:
    return Path(hf_hub_download(name, filename, local_files_only=offline(name)))


def offline(name: str) -> bool:
    """Whether this model has to come from the disk."""
    return Path(name).is_dir() or _silent(name, time.monotonic() // 60)


@lru_cache(8)
def _silent(name: str, minute: float) -> bool:
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"))
    except Exception as error:  # its HTTP library, and so these errors, differ by release
        return not isinstance(error, HfHubHTTPError)
    return False
