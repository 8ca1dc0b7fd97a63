"""What `speedup` and `train` return, and the checks that it can be saved."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
from torch import nn

from tersa.deploy.atomic import check_destination, check_not_input, locked, write_folder
from tersa.deploy.folder import CARD, MANIFEST, WEIGHTS, Origin, manifest_bytes, own_files
from tersa.deploy.hub_configs import hub_configs
from tersa.errors import TersaError
from tersa.graph.files import Files
from tersa.measure.operations import count_parameters
from tersa.models.any_spec import AnySpec
from tersa.models.runtime import Precision
from tersa.progress import notice
from tersa.resources import total_memory, trim_heap
from tersa.targets import DEFAULT_TARGET, find_target

if TYPE_CHECKING:
    from tersa.deploy.language import SavedText

# The original, our copy, the ONNX file, the runtime's copies of it, and what is compared or saved beside it.
MEMORY_PER_PARAMETER = 28  # bytes
ALWAYS_TRIED = 500_000_000  # parameters; the figure above is an estimate, and swap may make up the rest


@dataclass(frozen=True)
class Saved:
    """What goes into a saved folder."""

    model: Any  # a module with a `spec`; a traced one has no weights but those in its ONNX file
    compiled: Files  # the target's; Mask R-CNN and the pixel transformer have none
    precision: Precision
    batch: int
    texts: dict[str, str]  # by file name
    target: str = DEFAULT_TARGET
    card: str = ""
    original: Origin | None = None

    def write(self, folder: Path, force: bool = False) -> None:
        trim_heap()
        # Some backbones, and drafts, hold one tensor under two names, which safetensors refuses.
        weights, seen = self.model.state_dict(), set[int]()
        for name, weight in weights.items():
            weights[name] = weight.clone() if weight.untyped_storage().data_ptr() in seen else weight
            seen.add(weight.untyped_storage().data_ptr())
        files = ({WEIGHTS: safetensors.torch.save(weights)} if weights else {}) | self.compiled
        opens_elsewhere = find_target(self.target).made_for == "cpu"
        # The folder works without these, so they give way to the user's own files of those names.
        extras = (hub_configs(self.model.spec) if self.compiled and opens_elsewhere else {}) | (
            {CARD: self.card} if self.card else {}
        )
        theirs = {entry.name for entry in folder.iterdir()} - own_files(folder) if folder.is_dir() else set()
        texts = self.texts | {name: text for name, text in extras.items() if name not in theirs}
        for name in sorted(theirs & extras.keys()):
            notice(f"{folder / name} is yours, so it is kept. Check that it fits the new model.", always=True)
        others = {name: text.encode(errors="replace") for name, text in texts.items()}
        files[MANIFEST] = manifest_bytes(
            self.model.spec, self.target, self.precision, self.batch, files, others, self.original
        )
        write_folder(folder, files | others, force)


@dataclass(frozen=True)
class Result:
    model: nn.Module
    report: dict[str, Any]
    _saved: "Saved | SavedText | None" = field(repr=False)
    _inputs: tuple[Path, ...] = field(default=(), repr=False)
    _write_private: Callable[[Path, bool], None] = field(default=lambda *_: None, repr=False)  # beside the folder

    def save(self, folder: str | os.PathLike[str], force: bool = False) -> None:
        """Writes the folder whole or not at all. With `force`, it replaces Tersa's files in an existing one."""
        with locked(Path(folder)):
            write_result(self, Path(folder), force)


def write_result(result: Result, folder: Path, force: bool) -> None:
    """Saves a result, for a caller that holds the folder's lock."""
    if result._saved is None:
        raise TersaError("A check makes no model, so there is nothing to save. Leave out check=True.")
    check_not_input(folder, result._inputs)
    texts = {"report.json": json.dumps(result.report, indent=1)} | result._saved.texts
    check_destination(folder, force)
    result._write_private(folder, force)
    replace(result._saved, texts=texts).write(folder, force)


def checked_size(spec: AnySpec) -> int:
    """The model's parameters, if this machine has the memory to export it."""
    parameters = count_parameters(spec)
    needed = MEMORY_PER_PARAMETER * parameters
    if parameters > ALWAYS_TRIED and needed > total_memory():
        raise TersaError(
            f"The model has {parameters:,} parameters, for which this job needs about {needed / 1e9:.0f} GB of memory. "
            f"This machine has {total_memory() / 1e9:.0f} GB. Use a larger one."
        )
    return parameters
