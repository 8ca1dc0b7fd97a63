"""Opens any model for inference, each in its own runtime. A saved folder on the CPU does not import torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tersa.data.stream import Stream, batched
from tersa.deploy.folder import ONNX, is_saved, read_file, read_manifest
from tersa.deploy.session import Session, default_threads
from tersa.jobs.options import check_batch_and_threads
from tersa.models.networks.spec import AnySpec, exports
from tersa.models.spec import Reduction, Route, Run

if TYPE_CHECKING:
    from torch import nn

Model: TypeAlias = "str | os.PathLike[str] | nn.Module"


@dataclass(frozen=True)
class Runner:
    spec: AnySpec
    run: Run
    runtime: str
    batch: int
    route: Route | None = None

    def outputs(self, stream: Stream) -> Iterator[tuple[int, np.ndarray]]:
        """(position, output) for each readable picture."""
        return ((position, output) for position, output, _ in self.routed_outputs(stream))

    def routed_outputs(self, stream: Stream) -> Iterator[tuple[int, np.ndarray, bool]]:
        """Also whether a draft answered."""
        for group in batched(stream, self.batch):
            positions, pictures = zip(*group, strict=True)
            pixels = self.spec.preprocess.normalize(np.stack(pictures))
            answers = self.route(pixels) if self.route else (self.run(pixels), np.zeros(len(pixels), bool))
            yield from zip(positions, *answers, strict=True)


def detects(model: Model) -> bool:
    """Known without opening the model, as every detector is one of ours."""
    if isinstance(model, str | os.PathLike):
        return is_saved(Path(model)) and read_manifest(Path(model)).spec.detects
    return getattr(getattr(model, "spec", None), "detects", False)


@contextmanager
def open_runner(model: Model, batch: int | None, device: str, threads: int | None) -> Iterator[Runner]:
    """With no `batch`, a saved model runs at the one that it was tuned for."""
    check_batch_and_threads(batch, threads)
    if isinstance(model, str | os.PathLike) and is_saved(folder := Path(model)):
        manifest = read_manifest(folder)
        batch = batch or manifest.batch
        if device == "cpu" and exports(manifest.spec):
            precision = "int8" if manifest.precision == "int8" else "fp32"
            session = Session(read_file(folder, manifest, ONNX), threads, has_draft=bool(manifest.spec.draft))
            yield Runner(manifest.spec, session, f"ONNX Runtime {precision}", batch, session.route)
            return

    from tersa.deploy.devices import torch_threads

    with torch_threads(threads or default_threads()):
        yield torch_runner(model, batch or 1, device, threads)


def torch_runner(model: Model, batch: int, device: str, threads: int | None) -> Runner:
    """For a caller that has set torch's threads."""
    from tersa.deploy.devices import as_run, find_device
    from tersa.deploy.loading import load
    from tersa.deploy.modules import DeviceModule, OnnxModule
    from tersa.jobs.sources import open_model, original_run
    from tersa.models.cascade import Cascade
    from tersa.models.networks.base import Network
    from tersa.models.vit import ViT

    target = find_device(device)
    if isinstance(model, str | os.PathLike) and is_saved(Path(model)):
        model = load(model, device=device, threads=threads)
    if isinstance(model, OnnxModule):
        return Runner(model.spec, as_run(model), "ONNX Runtime", batch, model.session.route)
    model = DeviceModule(model, target, "fp32") if isinstance(model, Cascade) else model
    if isinstance(model, DeviceModule):
        return Runner(model.spec, as_run(model), "CUDA graph" if model.replays else "PyTorch fp32", batch, model.route)
    opened = model if isinstance(model, ViT) else open_model(model)
    if isinstance(opened, ViT | Network):
        return Runner(opened.spec, as_run(DeviceModule(opened, target, "fp32")), "PyTorch fp32", batch)
    spec = opened.spec.model_copy(update={"reduction": Reduction(shortcut=False)})
    return Runner(spec, original_run(opened, target), "PyTorch fp32", batch)
