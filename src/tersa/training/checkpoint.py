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
from tersa.deploy.resume import checked_record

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
        return checked_record(self.folder / STATE, _metadata, CHECKPOINT_VERSION, self.run)["progress"]

    def tensors(self) -> dict[str, Tensor]:
        return safetensors.torch.load((self.folder / STATE).read_bytes())

    def remove(self) -> None:
        for name in STATE, LOG:
            remove_file(self.folder / name)
        with contextlib.suppress(OSError):  # whatever else is there is the user's
            self.folder.rmdir()


def _metadata(path: Path) -> str:
    try:
        with safetensors.safe_open(path, "np") as file:
            return file.metadata()["tersa"]
    except safetensors.SafetensorError as error:
        raise ValueError(error) from error


def log_text(history: list[dict[str, float]]) -> str:
    """Writes the history as JSON Lines."""
    return "".join(json.dumps(row) + "\n" for row in history)
