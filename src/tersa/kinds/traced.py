"""Any image model, run by its own code. The kinds that rebuild a model as ours fall back on this one."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from tersa.adapt.any_module import describe_module
from tersa.adapt.detectors.modules import describe_detector, is_detector, names_a_detector
from tersa.adapt.importer import bare, unwrapped
from tersa.adapt.probabilities import find_activation
from tersa.adapt.running import original_run
from tersa.adapt.source import FunctionModule, Original, sharing_weights
from tersa.data.samples import sample_crops
from tersa.deploy.runner import Runner
from tersa.errors import TersaError, UnclearScores, UnreadableImage, Unsupported
from tersa.kinds.base import Kind
from tersa.measure import saliency
from tersa.measure.operations import gmacs_of
from tersa.models.devices import find_device
from tersa.models.outputs import SOFTMAXES, OutputActivation
from tersa.models.picture import Picture
from tersa.models.preprocess import Preprocess
from tersa.tasks import find_task

PROBING_PICTURES = 8


def _probing_pictures(examples: Sequence[Picture], preprocess: Preprocess) -> Iterator[np.ndarray]:
    """Some of the user's, from all over their list, and then sample photos."""
    for picture in examples[:: len(examples) // PROBING_PICTURES or 1][:PROBING_PICTURES]:
        with suppress(UnreadableImage):  # the job names it
            yield preprocess.read(picture)
    yield from map(preprocess.from_rgb, sample_crops(PROBING_PICTURES).values())


class BlackBox:
    """A model of which only the outputs can be seen."""

    def __init__(self, runner: Runner) -> None:
        if runner.spec.detects:
            raise TersaError("Of detectors, only those from `tersa train` can be explained. See `predict --draw`.")
        self.run, self.spec = runner.run, runner.spec
        self.preprocess, self.labels = runner.spec.preprocess, runner.spec.labels

    def saliency(self, picture: np.ndarray, label: int | None) -> tuple[saliency.Saliency, np.ndarray, Any]:
        pixels = self.preprocess.normalize(picture[None])
        return saliency.by_occlusion(self.run, pixels, label, self.labels is not None), picture, {}


class TracedKind(Kind):
    @property
    def gives(self) -> Literal["vectors", "boxes", "text"]:
        given = self.given
        is_live = isinstance(given.model, nn.Module)
        detects = is_detector(bare(given.model)) if is_live else names_a_detector(given.hub_name, given.config)
        return "boxes" if detects or given.task == "detect" else super().gives

    @cached_property
    def loaded(self) -> Any:
        return unwrapped(self.given.load())

    @cached_property
    def _original(self) -> Original:
        return self.completed(describe_detector(self.loaded, self.given) or describe_module(self.loaded, self.given))

    def completed(self, original: Original) -> Original:
        """Adds what the user states, and what the outputs' values show: probabilities, or a softmax at each pixel."""

        def activation(original: Original) -> OutputActivation | None:
            return find_activation(original, _probing_pictures(self.examples, original.spec.preprocess), given.scores)

        if (given := self.given).only_timed:
            return given.completed(original)
        with suppress(UnclearScores):
            if len(original.spec.output_shape) == 3 and not (given.task or original.spec.task or given.classes):
                original = original.stated(task="segment" if activation(original) in SOFTMAXES else None)
        original = given.completed(original)
        has_scores = find_task(original.spec, given.task).has_classes
        return original.stated(activation=activation(original)) if has_scores else original

    def original(self) -> Original:
        return self._original

    def runner(self, batch: int | None, device: str, threads: int | None) -> Runner:
        try:
            return self.own_runner(batch, device)
        except Unsupported:
            original = self.original()
            run = original_run(original, find_device(device))
            return Runner(original.spec, run, "PyTorch fp32", batch or 1, notes=original.notes, gmacs=self._gmacs)

    def _gmacs(self) -> float | None:
        original = self.original()
        counted = FunctionModule(sharing_weights(original.module), original.forward)
        return gmacs_of(counted, torch.zeros(1, *original.spec.preprocess.shape))

    def explained(self) -> Any:
        try:
            return super().explained()
        except Unsupported:
            return BlackBox(self.runner(1, "cpu", None))

    def notes(self) -> tuple[str, ...]:
        return self._original.notes if "_original" in vars(self) else self.own_notes()

    def saliency(self, module: Any, picture: np.ndarray, label: int | None) -> tuple[Any, np.ndarray, Any]:
        if isinstance(module, BlackBox):
            return module.saliency(picture, label)
        return self.own_saliency(module, picture, label)

    # A subclass has these for the models that it can rebuild.

    def own_runner(self, batch: int | None, device: str) -> Runner:
        raise NotImplementedError

    def own_notes(self) -> tuple[str, ...]:
        return self.given.notes

    def own_saliency(self, module: Any, picture: np.ndarray, label: int | None) -> tuple[Any, np.ndarray, Any]:
        raise NotImplementedError
