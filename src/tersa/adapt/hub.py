"""Where a model's files are. The hub is asked once whether it answers, as offline its client retries every file."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from tersa.errors import TersaError, first_line
from tersa.resources import environment


def refuse_checkpoints(name: str) -> None:
    """Refuses a Trainer's folder with no final model, as only the user knows which checkpoint is meant."""
    if not Path(name, "config.json").exists() and (found := list(Path(name).glob("checkpoint-*/config.json"))):
        last = max((config.parent for config in found), key=lambda folder: (len(folder.name), folder.name))
        raise TersaError(f"{name} holds checkpoints, but no final model. Pass one of them; the last is {last}.")


def without_prefix(name: str) -> str:
    """timm writes a hub id as hf-hub:ID, and a folder as local-dir:PATH."""
    if Path(name).exists() or not (match := re.fullmatch(r"(?i)(?:hf[-_]hub|(local-dir)):(.+)", name)):
        return name
    if match[1] and not Path(match[2]).is_dir():
        raise TersaError(f"{match[2]} is not a folder. After local-dir:, give the one that the model was saved to.")
    return match[2]


def repository(name: str) -> tuple[str, str | None]:
    """A folder, or a hub id with the revision that follows its @."""
    place, _, revision = (name, "", "") if Path(name).is_dir() else name.partition("@")
    return place, revision or None


def download(name: str, filename: str) -> Path:
    """Returns a hub model's file, from the cache if the hub does not answer."""
    from huggingface_hub import hf_hub_download  # a saved folder is served without it

    place, revision = repository(name)
    with _connected(name):
        return Path(hf_hub_download(place, filename, revision=revision, local_files_only=offline(name)))


@contextmanager
def _connected(name: str) -> Iterator[None]:
    """The errors of the hub's HTTP library, which differs by release, are known only by where they come from."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("http"):
            raise
        raise TersaError(f"The download of {name} broke off ({first_line(error)}). Run the command again.") from error


@contextmanager
def without_hub_code() -> Iterator[None]:
    """By default, transformers fetches kernels from the hub for a model that it builds, and runs them on a GPU."""
    with environment(USE_HUB_KERNELS="NO"):
        yield


def from_pretrained(kind: Any, name: str, **options: Any) -> Any:
    """Calls `from_pretrained` of a class of transformers, from the disk if the hub does not answer."""
    place, revision = repository(name)
    # If a model has only a pickle, transformers asks the hub to convert it, which opens a pull request there.
    with environment(DISABLE_SAFETENSORS_CONVERSION="1"), without_hub_code(), _connected(name):
        try:
            return kind.from_pretrained(place, revision=revision or "main", local_files_only=offline(name), **options)
        except ImportError as error:
            raise TersaError(f"{name} needs a package that is not installed. {first_line(error)}") from error


@contextmanager
def quietly() -> Iterator[None]:
    """Silences the warnings of transformers, for a caller that deals with missing weights itself."""
    logger = logging.getLogger("transformers")
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)


def offline(name: str) -> bool:
    """Whether this model has to come from the disk."""
    return Path(name).is_dir() or _silent(name, time.monotonic() // 60)


@lru_cache(8)
def _silent(name: str, minute: float) -> bool:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    try:
        place, revision = repository(name)
        get_hf_file_metadata(hf_hub_url(place, "config.json", revision=revision))
    except Exception as error:  # its HTTP library, and so these errors, differ by release
        return not isinstance(error, HfHubHTTPError)
    return False
