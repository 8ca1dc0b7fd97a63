"""A model as it is deployed: a saved folder, or what `tersa.load` made of one. It only runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tersa.deploy.folder import ONNX, read_file
from tersa.deploy.session import Session
from tersa.jobs.kinds.base import Given, Kind, Runner
from tersa.models.networks.spec import exports


class Compiled(Kind):
    @classmethod
    def claims(cls, given: Given) -> bool:
        if given.named:
            return given.for_inference and given.manifest is not None
        from tersa.deploy.modules import DeviceModule, OnnxModule  # a folder must not import torch

        return isinstance(given.model, OnnxModule | DeviceModule)

    @contextmanager
    def running(self, batch: int | None, device: str, threads: int | None) -> Iterator[Runner]:
        if (manifest := self.given.manifest) and device == "cpu" and exports(manifest.spec):
            onnx = read_file(Path(self.given.model), manifest, ONNX)
            session = Session(onnx, threads, bool(manifest.spec.draft), manifest.mixes_batch)
            runtime = f"ONNX Runtime {'int8' if manifest.precision == 'int8' else 'fp32'}"
            yield Runner(manifest.spec, session, runtime, batch or manifest.batch, session.route, self.notes())
        else:
            with super().running(batch, device, threads) as runner:
                yield runner

    def runner(self, batch: int | None, device: str, threads: int | None) -> Runner:
        """With no `batch`, a saved model runs at the one that it was tuned for."""
        from tersa.deploy.devices import as_run, find_device
        from tersa.deploy.loading import load

        find_device(device)
        manifest = self.given.manifest
        model: Any = load(self.given.model, device=device, threads=threads) if manifest else self.given.model
        batch = batch or (manifest.batch if manifest else 1)
        return Runner(model.spec, as_run(model), model.runtime, batch, model.route, self.notes())

    def notes(self) -> tuple[str, ...]:
        if (
            (manifest := self.given.manifest)
            and manifest.spec.task is None
            and manifest.spec.outputs == 1
            and not manifest.spec.detects
        ):
            return ("This folder has one output, and an earlier budget could not fail for that. Run `speedup` again.",)
        return ()

    def source(self) -> Any:
        raise self.cannot_serve("a PyTorch model")
