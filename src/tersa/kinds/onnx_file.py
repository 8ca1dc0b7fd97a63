"""An ONNX file from any framework. What it does not state of its input and its classes is asked for."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from tersa.adapt.any_module import describe_module
from tersa.adapt.class_lists import read_names
from tersa.adapt.detectors import rows, ultralytics
from tersa.adapt.importer import probe_pixels
from tersa.adapt.sidecars import Sidecars, stretched, ultralytics_task
from tersa.adapt.source import Original
from tersa.adapt.usage import Usage
from tersa.deploy.folder import MANIFEST, own_files
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.graph.from_onnx import import_graph
from tersa.graph.nodes import graph_gmacs
from tersa.graph.onnx_file import OnnxFile
from tersa.graph.onnx_module import LIBRARY, OnnxModule
from tersa.kinds.base import Given
from tersa.kinds.traced import TracedKind
from tersa.models.devices import as_run
from tersa.models.outputs import TaskName
from tersa.models.preprocess import Preprocess
from tersa.options import refuse_options
from tersa.tasks import find_task

TIMED_SIDE = 224  # where the file takes any size, and only its time is wanted


class OnnxKind(TracedKind):
    def __init__(self, given: Given) -> None:
        super().__init__(given)
        refuse_options("an ONNX file has its own weights", weights=given.weights)
        path = Path(given.model)
        if (path.parent / MANIFEST).exists() and path.name in own_files(path.parent):
            raise TersaError(f"{path} is part of a model that Tersa saved. Pass its folder, {path.parent}.")
        self.file = OnnxFile.read(path, given.output_name, any_output=given.only_timed)
        self.sidecars = Sidecars(path, self.file.signature.metadata)

    @classmethod
    def claims(cls, given: Given) -> bool:
        return given.named and Path(given.model).suffix.lower() == ".onnx" and not Path(given.model).is_dir()

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.file.path.absolute(), *self.file.data.values()

    @property
    def gives(self) -> Literal["vectors", "boxes"]:
        signature = self.file.signature
        states = "detect" in (self.given.task, ultralytics_task(signature.metadata)) or signature.output == "detections"
        return "boxes" if states else "vectors"

    def checksum(self) -> str:
        return self.file.checksum()

    def own_runner(self, batch: int | None, device: str) -> Runner:
        refuse_options("an ONNX file runs on the CPU", device=None if device == "cpu" else device)
        original, fixed = self.original(), self.file.signature.batch or 1
        padded = f", padded to a batch of {fixed}" * bool((batch or fixed) % fixed)
        runner = Runner(original.spec, as_run(original), LIBRARY + padded, batch or fixed, notes=original.notes)
        return replace(runner, gmacs=self._gmacs, bare=original.session)

    def _gmacs(self) -> float | None:
        """None for a graph that cannot be rebuilt, which still runs."""
        shape = self.original().spec.preprocess.shape
        with suppress(TersaError):
            return graph_gmacs(import_graph(self.file, shape, (1,)))
        return None

    @cached_property
    def _original(self) -> Original:
        given, notes = self.given, list[str]()
        preprocess = self._preprocess(notes)
        module = OnnxModule(self.file, probe_pixels(preprocess)[0].numpy())
        if others := self.file.other_outputs:
            notes.append(
                f"Tersa leaves out {', '.join(others[:6])}. A file from `speedup` has only the output "
                f"{self.file.signature.output}."
            )
        original = replace(describe_module(module, Usage(preprocess=preprocess)), library=LIBRARY, session=module.run)
        if self.gives == "boxes" and not given.only_timed:
            return self._detector(original).stated(traced="ONNX file", parameters=self.file.parameters).noting(*notes)
        signature, task = module.file.signature, self._task(original.spec.output_shape)
        stated = {"traced": "ONNX file", "signature": signature, "parameters": self.file.parameters, "task": task}
        original = self.completed(original.stated(**stated).noting(*notes))
        return original if given.classes is not None or given.only_timed else self._with_labels(original)

    def _detector(self, original: Original) -> Original:
        if self.given.classes is not None:
            labels = read_names(self.given.classes)
        elif stated := self.sidecars.labels():
            labels, original = stated[1], original.noting(f"The classes are read from {stated[0]}.")
        else:
            raise TersaError(f"Nothing in {self.name} or beside it names its classes. Pass --classes.")
        if ultralytics_task(metadata := self.file.signature.metadata):
            return ultralytics.describe(original, metadata, labels)
        return rows.reading_rows(original, labels)

    def _task(self, shape: tuple[int, ...]) -> TaskName | None:
        """An argmax chooses among classes, and a map with a channel for each listed class is a segmenter's."""
        chooses = self.file.argmax_axis is not None
        if self.sidecars.task or len(shape) == 1:
            return self.sidecars.task or ("classify" if chooses else None)
        listed = None if self.given.task or self.given.classes or self.given.only_timed else self.sidecars.labels()
        return "segment" if chooses or (listed and len(shape) == 3 and len(listed[1]) in shape[::2]) else None

    def _preprocess(self, notes: list[str]) -> Preprocess:
        given, (channels, *sides) = self.given, self.file.shape
        source, own = "preprocess=", given.preprocess
        if not own and (stated := self.sidecars.preprocess(channels or 3, given)):
            source, own = stated
            notes.append(f"The preprocessing is read from {source}.")
            own = self._for_bytes(own)
            self._check_statistics(own, source)
        own = own or self._stretched(notes)
        if not given.preprocess and given.bgr is None and (bgr := self.sidecars.bgr()) is not None:
            notes.append(f"The file's metadata states that its channels are in {'BGR' if bgr else 'RGB'} order.")
            own = own.updated(bgr=bgr)
        preprocess = given.applied(own)
        if any(own not in (None, size) for own, size in zip(self.file.shape, preprocess.shape, strict=True)):
            takes = "×".join(str(size or "any") for size in self.file.shape)
            flag = "--image-size" if given.image_size else "--crop" if given.crop else "--resize"
            raise TersaError(
                f"{self.name} takes {takes} values per image, but {flag if given.input_size else source} gives "
                f"{'×'.join(map(str, preprocess.shape))}. Give that size with --crop, or export the model for another."
            )
        if None in sides and not preprocess.free_size:
            notes.append(f"The file takes any size, and runs here at {preprocess.crop[0]}×{preprocess.crop[1]} alone.")
        return preprocess

    def _check_statistics(self, own: Preprocess, source: str) -> None:
        if not self.given.has_statistics and (stated := self.sidecars.statistics()):
            other = own.with_statistics(*stated[1])
            if not np.allclose([own.mean, own.std], [other.mean, other.std], atol=1e-3):
                raise TersaError(f"{source} and {stated[0]} differ on how pixels are scaled. Pass --mean and --std.")

    def _stretched(self, notes: list[str]) -> Preprocess:
        """Where nothing beside the file says how a picture is resized."""
        given, (channels, height, width) = self.given, self.file.shape
        size = given.input_size or ((TIMED_SIDE, TIMED_SIDE) if given.only_timed else (0, 0))
        if not ((height := height or size[0]) and (width := width or size[1])):
            raise TersaError(
                f"{self.name} takes pictures of any size, and nothing states one. Pass --image-size, or --crop H,W."
            )
        plain = stretched((height, width), (0,), (1,)).with_channels(channels or 3)
        if not given.has_geometry:
            notes.append(
                f"Each whole picture is resized to {height}×{width}, with no crop. For another way, pass --resize, "
                "--letterbox or --no-antialias."
            )
        if len(plain.mean) == 3 and given.bgr is None and self.sidecars.bgr() is None:
            notes.append("The channels are assumed to be in RGB order. For OpenCV's, pass --bgr.")
        if self.file.signature.input_type == "uint8":
            return self._for_bytes(plain)
        if given.only_timed or (given.mean is not None and given.std is not None):
            return plain
        if stated := self.sidecars.statistics():
            notes.append(f"The mean and std are read from {stated[0]}, for pixels that run from 0 to 1.")
            return plain.with_statistics(*stated[1])
        raise TersaError(
            f"Nothing in {self.name} or beside it says how its pixels are scaled. Pass --mean and --std, for pixels "
            "that run from 0 to 1: --mean 0 --std 1 leaves them so, and --mean 0 --std 1/255 gives 0 to 255. Pass "
            "--classes too or, if its outputs are no classes, --task."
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
