"""What `speedup` and `train` return, and the checks that it can be saved."""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import safetensors.torch
from torch import nn

from tersa.deploy.atomic import check_destination, write_folder
from tersa.deploy.export import export
from tersa.deploy.folder import MANIFEST, ONNX, WEIGHTS, Precision, manifest_bytes
from tersa.deploy.modules import as_run
from tersa.deploy.session import Session
from tersa.errors import TersaError
from tersa.measure.operations import count_parameters
from tersa.models.spec import Spec
from tersa.models.vit import ViT
from tersa.report.frame import Report

MAX_PARAMETERS = 500_000_000  # one ONNX file holds 2 GB
CHECKED_BATCH = 5
EXPORT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Saved:
    """What goes into a saved folder."""

    vit: ViT
    onnx: bytes
    precision: Precision
    batch: int
    texts: dict[str, str]  # by file name

    def write(self, folder: Path, force: bool = False) -> None:
        files = {WEIGHTS: safetensors.torch.save(self.vit.state_dict()), ONNX: self.onnx}
        files[MANIFEST] = manifest_bytes(self.vit.spec, self.precision, self.batch, files)
        write_folder(folder, files | {name: text.encode() for name, text in self.texts.items()}, force)


@dataclass(frozen=True)
class Result:
    model: nn.Module
    report: Report
    _saved: Saved = field(repr=False)

    def save(self, folder: str | os.PathLike[str], force: bool = False) -> None:
        """Writes the folder whole or not at all. An existing Tersa folder is replaced only with `force`."""
        texts = {"report.json": json.dumps(self.report, indent=1)} | self._saved.texts
        replace(self._saved, texts=texts).write(Path(folder), force)


def check_size(spec: Spec, output: str | os.PathLike[str] | None, force: bool, bytes_per_parameter: int = 5) -> None:
    if (parameters := count_parameters(spec)) > MAX_PARAMETERS:
        raise TersaError(
            f"The model has {parameters:,} parameters. One ONNX file holds {MAX_PARAMETERS:,} (ViT-L fits)."
        )
    if output is not None:
        check_destination(Path(output), force, size=bytes_per_parameter * parameters)


def check_export(vit: ViT, pixels: np.ndarray) -> bytes:
    """The float32 ONNX file, once it agrees with PyTorch at batch 1 and above."""
    session = Session(onnx := export(vit))
    expected = as_run(vit)(pixels)
    for actual in session(pixels), np.concatenate([session(one[None]) for one in pixels]):
        errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
        # The median, since rounding can tip a near tie between two merges in one image.
        if not np.median(errors) <= EXPORT_TOLERANCE:
            raise TersaError(
                f"The ONNX export differs from PyTorch by {np.median(errors):.1%}, so it was not shipped. "
                "Upgrade onnxruntime and onnxscript, or try another --reducer."
            )
    return onnx
