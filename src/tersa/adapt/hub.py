"""Asks the Hugging Face hub once whether it answers. With no network, its client would retry every file."""

import time
from functools import lru_cache
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError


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
