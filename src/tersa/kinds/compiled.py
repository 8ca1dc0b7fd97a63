"""A model as it is deployed: a saved folder, or what `tersa.load` made of one. It only runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tersa.deploy.migrate import format_notes
from tersa.deploy.opening import open_runner, own_device
from tersa.deploy.runner import Runner
from tersa.errors import Unsupported
from tersa.kinds.base import Given, Kind
from tersa.models.any_spec import exports
from tersa.models.traced_spec import TracedSpec
from tersa.options import refuse_options
from tersa.resources import default_threads

BATCHES_PER_THREAD = 8  # in a job that is long enough to give each thread its own


class Compiled(Kind):
    def __init__(self, given: Given) -> None:
        super().__init__(given)
        refuse_options("a saved model is run as it was saved", **given.changes)

    @classmethod
    def claims(cls, given: Given) -> bool:
        if given.named:
            as_saved = given.for_inference and not given.image_size  # only its weights can take another size
            return given.manifest is not None and (as_saved or isinstance(given.spec, TracedSpec))
        from tersa.deploy.modules import RuntimeModule  # a folder must not import torch

        return isinstance(given.model, RuntimeModule)

    @contextmanager
    def running(self, batch: int | None, device: str | None, threads: int | None) -> Iterator[Runner]:
        manifest = self.given.manifest
        if manifest and exports(manifest.spec) and (own := own_device(Path(self.given.model), manifest, device)):
            threads = threads or default_threads()
            is_long = len(self.examples) >= BATCHES_PER_THREAD * threads * (batch or manifest.batch)
            workers = threads if is_long else 1
            yield open_runner(Path(self.given.model), manifest, batch, threads, workers, self.shows_paths, own)
        else:
            with super().running(batch, device, threads) as runner:
                yield runner

    def runner(self, batch: int | None, device: str, threads: int | None) -> Runner:
        """Opens it in PyTorch. With no `batch`, it runs at the one that it was tuned for."""
        from tersa.deploy.loading import load
        from tersa.models.devices import as_run, find_device

        find_device(device)
        manifest = self.given.manifest
        model: Any = load(self.given.model, device=device, threads=threads) if manifest else self.given.model
        batch = batch or (manifest.batch if manifest else 1)
        return Runner(model.spec, as_run(model), model.runtime, batch, model.route, self.notes(), bare=model.session)

    def notes(self) -> tuple[str, ...]:
        return format_notes(self.given.spec) if self.given.manifest else ()

    def explained(self) -> Any:
        from tersa.kinds.traced import BlackBox

        if not isinstance(self.given.spec, TracedSpec):
            raise self.cannot_serve("a PyTorch model")
        return BlackBox(self.runner(1, "cpu", None))

    def saliency(self, module: Any, picture: Any, label: int | None) -> Any:
        return module.saliency(picture, label)

    def cannot_serve(self, needed: str) -> Unsupported:
        if isinstance(self.given.spec, TracedSpec):
            return Unsupported(f"{self.name} is only an ONNX file, which this job cannot change.", "Pass the original.")
        return super().cannot_serve("a PyTorch model" if needed == "a vision transformer" else needed)
