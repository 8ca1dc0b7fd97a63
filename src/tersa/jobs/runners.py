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
from tersa.models.spec import Reduction, Run, Spec

if TYPE_CHECKING:
    from torch import nn

Model: TypeAlias = "str | os.PathLike[str] | nn.Module"


@dataclass(frozen=True)
class Runner:
    spec: Spec
    run: Run
    runtime: str
    batch: int

    def outputs(self, stream: Stream) -> Iterator[tuple[int, np.ndarray]]:
        """(position, output) for each readable picture."""
        for group in batched(stream, self.batch):
            positions, pictures = zip(*group, strict=True)
            yield from zip(positions, self.run(self.spec.preprocess.normalize(np.stack(pictures))), strict=True)


@contextmanager
def open_runner(model: Model, batch: int | None, device: str, threads: int | None) -> Iterator[Runner]:
    """With no `batch`, a saved model runs at the one that it was tuned for."""
    check_batch_and_threads(batch, threads)
    if isinstance(model, str | os.PathLike) and is_saved(folder := Path(model)):
        manifest = read_manifest(folder)
        batch = batch or manifest.batch
        if device == "cpu":
            precision = "int8" if manifest.precision == "int8" else "fp32"
            yield Runner(
                manifest.spec, Session(read_file(folder, manifest, ONNX), threads), f"ONNX Runtime {precision}", batch
            )
            return

    from tersa.deploy.modules import DeviceModule, OnnxModule, as_run, find_device, load, torch_threads
    from tersa.jobs.sources import open_source, original_run
    from tersa.models.vit import ViT

    target, batch = find_device(device), batch or 1
    if isinstance(model, str | os.PathLike) and is_saved(Path(model)):
        model = load(model, device=device)
    with torch_threads(threads or default_threads()):
        if isinstance(model, OnnxModule | DeviceModule):
            yield Runner(
                model.spec, as_run(model), "ONNX Runtime" if isinstance(model, OnnxModule) else "CUDA graph", batch
            )
        elif isinstance(model, ViT):
            yield Runner(model.spec, as_run(DeviceModule(model, target, "fp32")), "PyTorch fp32", batch)
        else:
            source = open_source(model)
            spec = source.spec.model_copy(update={"reduction": Reduction(shortcut=False)})
            yield Runner(spec, original_run(source, target), "PyTorch fp32", batch)
