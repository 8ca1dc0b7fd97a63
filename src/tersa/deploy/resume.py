"""Whether a job may go on from the work that an earlier one left."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tersa.deploy.atomic import sibling
from tersa.errors import TersaError, first_line

AFRESH = "or start afresh with --force instead of --resume"


def work_folder(output: Path) -> Path:
    """Returns the private folder beside the output of `speedup`."""
    return sibling(output, ".work")


def earlier_work(place: Path) -> TersaError:
    """Makes the error for work that a new run would overwrite."""
    return TersaError(f"{place} holds the work of an earlier run. Go on with --resume, or discard it with --force.")


def checked_record(path: Path, read: Callable[[Path], str | bytes], newest: int, run: dict[str, Any]) -> dict[str, Any]:
    """The JSON that describes saved work. It is refused if it is damaged, of a newer format, or from another run."""
    try:
        record = json.loads(read(path))
        version, earlier = int(record["format_version"]), dict(record["run"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise TersaError(f"{path} is damaged ({first_line(error)}). Restore it, {AFRESH}.") from error
    if version > newest:
        raise TersaError(f"{path} was written by a newer Tersa. Upgrade, {AFRESH}.")
    run = json.loads(json.dumps(run))  # as it would be saved
    if changed := [name for name in run | earlier if run.get(name) != earlier.get(name)]:
        raise TersaError(f"{path} is from a run that differs in: {', '.join(changed)}. Repeat that run, {AFRESH}.")
    return record
