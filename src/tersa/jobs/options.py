"""The options that several jobs take, and the files that hold them."""

import tomllib
from pathlib import Path
from typing import Any

from tersa.errors import TersaError, first_line

MAX_BATCH = 1024
MAX_THREADS = 1024
MAX_TOML_BYTES = 1_000_000


def check_batch_and_threads(batch: int | None, threads: int | None) -> None:
    for name, value, highest in ("batch", batch, MAX_BATCH), ("threads", threads, MAX_THREADS):
        if value is not None and not (isinstance(value, int) and 1 <= value <= highest):
            raise TersaError(f"{name} must be a whole number from 1 to {highest}, not {value}.")


def read_toml(path: Path, newest: int) -> dict[str, Any]:
    """The caller puts the file's name before any message."""
    if path.stat().st_size > MAX_TOML_BYTES:
        raise TersaError(f"Such a file may hold {MAX_TOML_BYTES:,} bytes at most.")
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise TersaError("It is not UTF-8. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise TersaError(f"It is not valid TOML: {first_line(error)}.") from error
    if isinstance(version := fields.get("format_version"), int) and version > newest:
        raise TersaError(f"Its format version, {version}, is newer than this Tersa's {newest}. Upgrade Tersa.")
    return fields


def beside(folder: Path, model: str) -> str:
    """A model that a file in `folder` names: a folder from there, or else a hub id or a name."""
    local = folder / Path(model).expanduser()
    return str(local) if local.is_dir() else model
