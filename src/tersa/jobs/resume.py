"""Whether a job may go on from the work that an earlier one left."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from tersa.errors import TersaError, first_line

AFRESH = "or start afresh with --force instead of --resume"


def checked_record(path: Path, read: Callable[[Path], str | bytes], newest: int, run: dict[str, Any]) -> dict[str, Any]:
    """The JSON that describes saved work. It is refused if it is damaged, of a newer format, or from another run."""
    try:
        record = json.loads(read(path))
        version, earlier = int(record["format_version"]), dict(record["run"])
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise TersaError(f"{path} is damaged ({first_line(error)}). Restore it, {AFRESH}.") from error
    if version > newest:
        raise TersaError(f"{path} was written by a newer Tersa. Upgrade, {AFRESH}.")
    if changed := [name for name in run | earlier if run.get(name) != earlier.get(name)]:
        raise TersaError(f"{path} is from a run that differs in: {', '.join(changed)}. Repeat that run, {AFRESH}.")
    return record
