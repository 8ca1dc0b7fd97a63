"""An ONNX file from any framework. Nothing of its input or its classes is guessed."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from tersa.adapt.any_module import describe_module
from tersa.adapt.detectors import refuse_detector
from tersa.adapt.sidecars import Sidecars, stretched
from tersa.adapt.source import Original, Usage
from tersa.deploy.folder import MANIFEST, own_files
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.graph.from_onnx import import_graph
from tersa.graph.nodes import graph_gmacs
from tersa.graph.onnx_file import LIBRARY, OnnxFile, OnnxModule
from tersa.kinds.base import Given
from tersa.kinds.traced import TracedKind
from tersa.models.devices import as_run
from tersa.models.outputs import OutputActivation
from tersa.models.preprocess import Preprocess
from tersa.options import read_statistics, refuse_options
from tersa.tasks import find_task

ACTIVATIONS: dict[str, OutputActivation] = {"Softmax": "softmax", "Sigmoid": "sigmoid", "LogSoftmax": "log_softmax"}
TIMED_SIDE = 224  # where the file takes any size, and only its time is wanted


class OnnxKind(TracedKind):
    def __init__(self, given: Given) -> None:
        super().__init__(given)
        refuse_options("an ONNX file has its own weights", weights=given.weights)
        path = Path(given.model)
        if (path.parent / MANIFEST).exists() and path.name in own_files(path.parent):
            raise TersaError(f"{path} is part of a model that Tersa saved. Pass its folder, {path.parent}.")
        self.file = OnnxFile.read(path)
        self.sidecars = Sidecars(path, self.file.signature.metadata)
        refuse_detector(self.name, classes=self.sidecars.architectures)

    @classmethod
    def claims(cls, given: Given) -> bool:
        return given.named and Path(given.model).suffix.lower() == ".onnx" and not Path(given.model).is_dir()

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.file.path.absolute(), *self.file.data

    def checksum(self) -> str:
        return self.file.checksum()

    def own_runner(self, batch: int | None, device: str) -> Runner:
        refuse_options("an ONNX file runs on the CPU", device=None if device == "cpu" else device)
        original, fixed = self.original(), self.file.signature.batch or 1
        padded = f", padded to a batch of {fixed}" * bool((batch or fixed) % fixed)
        runner = Runner(original.spec, as_run(original), LIBRARY + padded, batch or fixed, notes=original.notes)
        return replace(runner, gmacs=self._gmacs, bare=original.session)

    def _gmacs(self) -> float | None:
        """None for a graph with branches, which still runs."""
        with suppress(TersaError):
            return graph_gmacs(import_graph(self.file, self.original().spec.preprocess.shape))
        return None

    @cached_property
    def _original(self) -> Original:
        notes, module = list[str](), OnnxModule(self.file)
        preprocess = self._preprocess(notes)
        shape = module(torch.zeros(1, *preprocess.shape)).shape[1:]
        original = describe_module(module, Usage(preprocess))
        original = replace(original, library=LIBRARY, session=module.run).stated(
            traced="ONNX file",
            signature=self.file.signature.model_copy(update={"output_shape": tuple(shape)}),
            activation=ACTIVATIONS.get(self.file.last_operator, original.spec.activation),
            parameters=self.file.parameters,
            task=self.sidecars.task,
        )
        original = self.given.completed(original.noting(*notes))
        return original if self.given.classes is not None or self.given.only_timed else self._with_labels(original)

    def _preprocess(self, notes: list[str]) -> Preprocess:
        given, (channels, *sides) = self.given, self.file.shape
        source, preprocess = "preprocess=", given.preprocess
        if not preprocess and (stated := self.sidecars.preprocess(channels or 3)):
            source, preprocess = stated
            notes.append(f"The preprocessing is read from {source}.")
            preprocess = self._for_bytes(preprocess)
        preprocess = given.usage.sized(preprocess or self._stretched(notes))
        if any(own not in (None, size) for own, size in zip(self.file.shape, preprocess.shape, strict=True)):
            takes = "×".join(str(size or "any") for size in self.file.shape)
            raise TersaError(
                f"{self.name} takes {takes} values per image, but {'--image-size' if given.image_size else source} "
                f"gives {'×'.join(map(str, preprocess.shape))}. Leave that out, or export the model for it."
            )
        if None in sides:
            notes.append(f"The file takes any size, and runs here at {preprocess.crop[0]}×{preprocess.crop[1]} alone.")
        return preprocess.with_statistics(*read_statistics(given.mean, given.std))

    def _stretched(self, notes: list[str]) -> Preprocess:
        """Where nothing says how a picture is resized."""
        given, (channels, height, width) = self.given, self.file.shape
        side = given.image_size or (TIMED_SIDE if given.only_timed else None)
        height, width = height or side, width or side
        if not (height and width):
            raise TersaError(f"{self.name} takes pictures of any size, and nothing states one. Pass --image-size.")
        plain = stretched((height, width), (0,), (1,)).with_channels(channels or 3)
        notes.append(
            f"Each whole picture is resized to {height}×{width}, {'in RGB, ' * (len(plain.mean) == 3)}with no crop. "
            "For another way, pass preprocess=tersa.Preprocess(...) in Python."
        )
        if self.file.signature.input_type == "uint8":
            return self._for_bytes(plain)
        if given.only_timed or (given.mean is not None and given.std is not None):
            return plain
        if stated := self.sidecars.statistics():
            notes.append(f"The mean and std are read from {stated[0]}, for pixels that run from 0 to 1.")
            return plain.with_statistics(*stated[1])
        raise TersaError(
            f"Nothing in {self.name} or beside it says how its pixels are scaled. Pass --mean and --std, for pixels "
            "that run from 0 to 1: --mean 0 --std 1 leaves them so, and --mean 0 --std 1/255 gives 0 to 255. For a "
            "classifier or a segmenter, pass --classes too."
        )

    def _for_bytes(self, preprocess: Preprocess) -> Preprocess:
        """A file that takes 8-bit pixels scales them itself."""
        if self.file.signature.input_type != "uint8":
            return preprocess
        refuse_options("the file takes 8-bit pixels as they are", mean=self.given.mean, std=self.given.std)
        return preprocess.with_statistics([0], [1 / 255])

    def _with_labels(self, original: Original) -> Original:
        if not (task := find_task(original.spec, self.given.task)).has_classes:
            return original
        if not (stated := self.sidecars.labels()):
            raise TersaError(
                f"Nothing in {self.name} or beside it names its classes. Pass --classes, with a file of "
                f"{len(task.labels or ())} lines. If its outputs are no classes, pass --task."
            )
        source, labels = stated
        if len(labels) != len(task.labels or ()):
            raise TersaError(
                f"{self.name} has {len(task.labels or ())} classes, but {source} names {len(labels)}. Pass --classes."
            )
        return original.stated(labels=labels).noting(f"The classes are read from {source}.")
