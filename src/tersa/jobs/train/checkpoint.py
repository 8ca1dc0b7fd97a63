"""Where an unfinished run keeps its state: one safetensors file, replaced in one step, and its log."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from tersa.deploy.atomic import remove_file, write_file
from tersa.errors import TersaError, first_line

CHECKPOINT_VERSION = 1
BYTES_PER_PARAMETER = 32  # two checkpoints while one replaces the other, each with the best weights and Adam's moments
STATE, LOG = "state.safetensors", "metrics.jsonl"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    run: dict[str, Any]  # all that must be the same for the run to go on

    def exists(self) -> bool:
        return (self.folder / STATE).exists()

    def save(self, tensors: dict[str, Tensor], progress: dict[str, Any]) -> None:
        about = {"format_version": CHECKPOINT_VERSION, "run": self.run, "progress": progress}
        write_file(self.folder / STATE, safetensors.torch.save(tensors, {"tersa": json.dumps(about)}))

    def log(self, history: list[dict[str, float]]) -> None:
        write_file(self.folder / LOG, log_text(history).encode())

    def progress(self) -> dict[str, Any]:
        afresh = "or start afresh with --force instead of --resume"
        return checked_metadata(self.folder / STATE, CHECKPOINT_VERSION, self.run, afresh)["progress"]

    def tensors(self) -> dict[str, Tensor]:
        return safetensors.torch.load((self.folder / STATE).read_bytes())

    def remove(self) -> None:
        for name in STATE, LOG:
            remove_file(self.folder / name)
        with contextlib.suppress(OSError):  # whatever else is there is the user's
            self.folder.rmdir()


def checked_metadata(path: Path, newest: int, run: dict[str, Any], afresh: str) -> dict[str, Any]:
    """Of a file of saved work. It is refused if it is damaged, of a newer format, or from another run."""
    try:
        with safetensors.safe_open(path, "np") as file:
            about = json.loads(file.metadata()["tersa"])
        version, earlier = int(about["format_version"]), dict(about["run"])
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise TersaError(f"{path} is damaged ({first_line(error)}). Restore it, {afresh}.") from error
    if version > newest:
        raise TersaError(f"{path} was written by a newer Tersa. Upgrade, {afresh}.")
    if changed := [name for name in run | earlier if run.get(name) != earlier.get(name)]:
        raise TersaError(f"{path} is from a run that differs in: {', '.join(changed)}. Repeat that run, {afresh}.")
    return about


def log_text(history: list[dict[str, float]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in history)
