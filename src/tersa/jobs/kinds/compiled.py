"""A model as it is deployed: a saved folder, or what `tersa.load` made of one. It only runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tersa.deploy.folder import read_onnx
from tersa.deploy.session import Session
from tersa.errors import Unsupported
from tersa.jobs.kinds.base import Given, Kind, Runner
from tersa.jobs.options import refuse_options
from tersa.models.networks.spec import exports
from tersa.models.traced_spec import TracedSpec


class Compiled(Kind):
    def __init__(self, given: Given) -> None:
        super().__init__(given)
        refuse_options("a saved model is run as it was saved", **given.changes)

    @classmethod
    def claims(cls, given: Given) -> bool:
        if given.named:
            return given.manifest is not None and (given.for_inference or isinstance(given.spec, TracedSpec))
        from tersa.deploy.modules import DeviceModule, OnnxModule  # a folder must not import torch

        return isinstance(given.model, OnnxModule | DeviceModule)

    @contextmanager
    def running(self, batch: int | None, device: str, threads: int | None) -> Iterator[Runner]:
        if (manifest := self.given.manifest) and device == "cpu" and exports(manifest.spec):
            onnx = read_onnx(Path(self.given.model), manifest)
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

    def explained(self) -> Any:
        from tersa.jobs.kinds.traced import Opaque

        if not isinstance(self.given.spec, TracedSpec):
            raise self.cannot_serve("a PyTorch model")
        return Opaque(self.runner(1, "cpu", None))

    def saliency(self, module: Any, picture: Any, label: int | None) -> Any:
        return module.saliency(picture, label)

    def cannot_serve(self, needed: str) -> Unsupported:
        if isinstance(self.given.spec, TracedSpec):
            return Unsupported(f"{self.name} is only an ONNX file, which this job cannot change.", "Pass the original.")
        return super().cannot_serve("a PyTorch model" if needed == "a vision transformer" else needed)
