"""What `speedup` and `train` return, and the checks that it can be saved."""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.torch
from torch import nn

from tersa.deploy.atomic import check_destination, write_folder
from tersa.deploy.export import export
from tersa.deploy.export_network import export_network
from tersa.deploy.folder import MANIFEST, ONNX, WEIGHTS, Precision, manifest_bytes
from tersa.deploy.modules import as_run
from tersa.deploy.session import Session
from tersa.errors import TersaError
from tersa.measure.operations import count_parameters
from tersa.models.build import AnyModel
from tersa.models.networks.spec import AnySpec, exports
from tersa.models.vit import ViT
from tersa.report.frame import Report

if TYPE_CHECKING:
    from tersa.deploy.language import SavedText

MAX_PARAMETERS = 500_000_000  # one ONNX file holds 2 GB
CHECKED_BATCH, CHECKED_DETECTIONS = 5, 10
EXPORT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Saved:
    """What goes into a saved folder."""

    model: AnyModel
    onnx: bytes | None  # Mask R-CNN and the pixel transformer have none
    precision: Precision
    batch: int
    texts: dict[str, str]  # by file name

    def write(self, folder: Path, force: bool = False) -> None:
        # Copies, as some backbones hold one tensor under two names, which safetensors refuses.
        weights = self.model.state_dict()
        weights = weights if isinstance(self.model, ViT) else {name: w.clone() for name, w in weights.items()}
        files = {WEIGHTS: safetensors.torch.save(weights)} | ({ONNX: self.onnx} if self.onnx else {})
        files[MANIFEST] = manifest_bytes(self.model.spec, self.precision, self.batch, files)
        write_folder(folder, files | {name: text.encode() for name, text in self.texts.items()}, force)


@dataclass(frozen=True)
class Result:
    model: nn.Module
    report: Report
    _saved: "Saved | SavedText" = field(repr=False)

    def save(self, folder: str | os.PathLike[str], force: bool = False) -> None:
        """Writes the folder whole or not at all. An existing Tersa folder is replaced only with `force`."""
        texts = {"report.json": json.dumps(self.report, indent=1)} | self._saved.texts
        replace(self._saved, texts=texts).write(Path(folder), force)


def check_size(spec: AnySpec, output: str | os.PathLike[str] | None, force: bool, bytes_per_parameter: int = 5) -> None:
    if (parameters := count_parameters(spec)) > MAX_PARAMETERS:
        raise TersaError(
            f"The model has {parameters:,} parameters. One ONNX file holds {MAX_PARAMETERS:,} (ViT-L fits)."
        )
    if output is not None:
        check_destination(Path(output), force, size=bytes_per_parameter * parameters)


def export_any(model: AnyModel) -> bytes | None:
    """The float32 ONNX file, if the model has one."""
    if not exports(model.spec):
        return None
    return export(model) if isinstance(model, ViT) else export_network(model)


def save_unchecked(model: AnyModel, folder: Path) -> None:
    """For measuring what a model costs, as it would be deployed."""
    Saved(model, export_any(model), "fp32", 1, {}).write(folder)


def check_export(model: AnyModel, pixels: np.ndarray) -> bytes | None:
    """That file, once it agrees with PyTorch at batch 1 and above."""
    if (onnx := export_any(model)) is None:
        return None
    session, expected = Session(onnx), as_run(model)(pixels)
    for actual in session(pixels), np.concatenate([session(one[None]) for one in pixels]):
        # The median, since rounding can tip a near tie between two merges, or two boxes, in one image.
        if not (error := np.median(_errors(actual, expected))) <= EXPORT_TOLERANCE:
            raise TersaError(
                f"The ONNX export differs from PyTorch by {error:.1%}, so it was not shipped. "
                "Upgrade onnxruntime and onnxscript, or try another --reducer or backbone."
            )
    return onnx


def _errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    if expected.ndim == 2:
        return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # Detections of nearly equal score may swap places, so each of the best is held against the row nearest to it.
    gaps = np.abs(expected[:, :CHECKED_DETECTIONS, None] - actual[:, None]) / np.maximum(np.abs(actual[:, None]), 1)
    return gaps.max(3).min(2)
