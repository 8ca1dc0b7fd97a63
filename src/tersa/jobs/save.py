"""`tersa.save`: a live model of ours, as a folder that every job opens."""

import copy
import os
from pathlib import Path

from torch import nn

from tersa.adapt.importer import probe_pixels
from tersa.deploy.atomic import check_destination, locked
from tersa.deploy.result import Saved
from tersa.errors import TersaError
from tersa.graph.checks import check_export
from tersa.graph.files import onnx_files
from tersa.graph.session import Session
from tersa.kinds import resolve
from tersa.models.networks.base import Network
from tersa.models.vit import ViT
from tersa.resources import default_threads


def save(model: nn.Module, folder: str | os.PathLike[str], *, force: bool = False) -> None:
    """Writes a model from `reduce_tokens` or `create_model`: its weights, and a float32 ONNX file that agrees."""
    if not isinstance(model, ViT | Network):
        cure = "Call its own save_pretrained." if hasattr(model, "save_pretrained") else "Save its state_dict."
        raise TersaError(f"tersa.save takes Tersa's own image models, not a {type(model).__name__}. {cure}")
    with locked(path := Path(folder)):
        check_destination(path, force)
        kind = resolve(copy.deepcopy(model).eval())
        module, onnx = kind.module(), kind.export()
        if onnx:
            check_export(module, Session(onnx, default_threads()), probe_pixels(module.preprocess).numpy())
        Saved(module, onnx_files(onnx) if onnx else {}, "fp32", 1, {}).write(path, force)
