"""Any model that a user may name, our own saved folders included."""

import copy
import os
from pathlib import Path

import torch
from torch import nn

from tersa.adapt.fetch import fetch_model
from tersa.adapt.from_cnn import import_network, is_cnn
from tersa.adapt.importer import ModelLike, describe, unwrapped
from tersa.adapt.source import Source, inference
from tersa.deploy.devices import as_run
from tersa.deploy.folder import is_saved
from tersa.deploy.loading import load
from tersa.deploy.modules import DeviceModule, OnnxModule
from tersa.errors import TersaError
from tersa.jobs.kinds import reads_text
from tersa.models.build import new_network
from tersa.models.networks.base import Network, carry_over
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Reduction, Run
from tersa.models.vit import ViT


def open_source(model: ModelLike, preprocess: Preprocess | None = None) -> Source:
    """A saved folder counts as its weights with no reduction, so a second search starts from the true original.

    Weights that were fitted to their reduction keep it.
    """
    if isinstance(model, OnnxModule | DeviceModule):
        raise TersaError('This model is already compiled. Pass its folder, or tersa.load(folder, runtime="torch").')
    if not isinstance(model, nn.Module | str | os.PathLike):
        raise TersaError(f"A model must be a name, a folder or an nn.Module, not {type(model).__name__}.")
    if reads_text(model):
        raise TersaError(
            f"{public_name(model)} is a language model, and this job takes images. See `tersa generate --help`."
        )
    if not isinstance(model, nn.Module) and is_saved(Path(model)):
        model = load(model, runtime="torch")
    model = unwrapped(model) if isinstance(model, nn.Module) else model
    if isinstance(model, ViT) and not model.spec.fitted:
        model = model.reduced(Reduction(shortcut=False))
    return describe(model, preprocess)


def open_model(model: ModelLike, preprocess: Preprocess | None = None) -> Source | Network:
    """A ViT as `open_source` gives it, or a convolutional network."""
    if isinstance(model, str | os.PathLike) and not reads_text(model):
        model = load(model, runtime="torch") if is_saved(Path(model)) else fetch_model(os.fspath(model), cnn=True)
    if isinstance(model, nn.Module) and not isinstance(model, OnnxModule | DeviceModule):
        model = unwrapped(model)
        if isinstance(model, Network):
            return _with_preprocess(model, preprocess) if preprocess else model
        if is_cnn(model):
            return import_network(model, preprocess)
    return open_source(model, preprocess)


def _with_preprocess(network: Network, preprocess: Preprocess) -> Network:
    changed = new_network(network.spec.model_copy(update={"preprocess": preprocess}))
    carry_over(network, changed)
    return changed


def public_name(model: ModelLike) -> str:
    """Reports get passed around, so a folder appears without the path to it."""
    if isinstance(model, nn.Module):
        return type(model).__name__
    return Path(model).resolve().name if Path(model).exists() else os.fspath(model)


def original_run(source: Source, device: torch.device) -> Run:
    """The model as its own library runs it."""
    module = source.module if device.type == "cpu" else copy.deepcopy(source.module).to(device)

    def forward(pixels: torch.Tensor) -> torch.Tensor:
        with inference(module):
            return source.forward(module, pixels)

    return as_run(forward, device)
