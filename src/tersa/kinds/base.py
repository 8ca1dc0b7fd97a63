"""What a job may ask of a model. Nothing here imports torch until it is needed."""

import copy
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

import numpy as np

from tersa.adapt.hub import download
from tersa.adapt.usage import Usage
from tersa.deploy.folder import CONFIG, Manifest, holds_text_model, is_saved, read_manifest
from tersa.deploy.runner import Runner
from tersa.errors import TersaError, Unsupported
from tersa.graph.files import onnx_files
from tersa.models.bit_depth import PixelRange
from tersa.models.picture import Picture
from tersa.options import public_name

if TYPE_CHECKING:
    from torch import nn

    from tersa.adapt.source import Original, Source
    from tersa.measure.saliency import Saliency

Model: TypeAlias = "str | os.PathLike[str] | nn.Module"
Described = TypeVar("Described", bound="Original")

ADVICE = {
    "an image model": "For a language model, see `tersa generate --help`.",
    "a vision transformer": "Other models have no tokens to reduce. `tersa list` shows those that are supported.",
    "a CNN": "A detector needs a convolutional backbone, such as timm/resnet18.a1_in1k or uniform_s.",
    "a causal language model": "Choose one, such as distilbert/distilgpt2.",
    "a PyTorch model": 'Pass the model that it was exported from, or tersa.load(folder, runtime="torch").',
}


@dataclass(frozen=True, eq=False)
class Given(Usage):
    """MODEL as the user gave it, and what can be told of it without its weights."""

    model: Any
    for_inference: bool = False
    only_timed: bool = False  # whether its answers go unread, so that its preprocessing and classes do not matter
    loading_notes: list[str] = field(default_factory=list, init=False)  # what `load` left out or assumed

    @property
    def notes(self) -> tuple[str, ...]:
        """What loading it left out or assumed."""
        return self._still_assumed(self.loading_notes)

    def completed(self, original: Described) -> Described:
        """Adds the user's classes, and what was assumed of the user's weights. A map with classes is a mask's."""
        from tersa.adapt.classes import with_classes

        original = replace(original, notes=self._still_assumed([*original.notes, *self.loading_notes]))
        names_a_map = self.classes is not None and len(original.spec.output_shape) > 1
        if (self.task or original.spec.task or names_a_map * "segment") == "segment":
            original = self._for_masks(original.stated(task="segment"))
        return original if self.classes is None else with_classes(original, self.classes)

    def _for_masks(self, original: Described) -> Described:
        if self.preprocess or self.has_geometry or not (preprocess := original.spec.preprocess).crops:
            return original
        size = "×".join(map(str, preprocess.crop))
        whole = replace(original.stated(preprocess=preprocess.uncropped()), transform=None)
        return whole.noting(f"A mask covers the whole picture, so that is resized to {size}, with no crop.")

    def _still_assumed(self, notes: list[str]) -> tuple[str, ...]:
        from tersa.adapt.source import STATE_IT

        is_stated = self.preprocess or (self.has_geometry and self.mean is not None and self.std is not None)
        ending = "Your options take the place of its own." if self.has_statistics or self.has_geometry else STATE_IT
        return tuple(note.replace(STATE_IT, ending) for note in notes if not (is_stated and STATE_IT in note))

    @property
    def named(self) -> bool:
        """Whether it is a name or a path, and not a live module."""
        return isinstance(self.model, str | os.PathLike)

    @property
    def hub_name(self) -> str:
        """A Hugging Face id, a timm name or one of ours. Empty for a path or a module."""
        return os.fspath(self.model) if self.named and not Path(self.model).exists() else ""

    @property
    def saved(self) -> bool:
        return self.named and is_saved(Path(self.model))

    @cached_property
    def manifest(self) -> Manifest | None:
        """The manifest, if it is an image model that Tersa saved."""
        return read_manifest(Path(self.model)) if self.saved and not holds_text_model(Path(self.model)) else None

    @property
    def spec(self) -> Any:
        """The spec, if it is an image model of ours, saved or live."""
        return getattr(self.manifest or self.model, "spec", None)

    @cached_property
    def config(self) -> dict[str, Any]:
        """Its config.json. Empty if that cannot be read, so that opening the model says what is wrong."""
        if not self.named or self.saved or (self.hub_name and "/" not in self.hub_name):
            return {}
        try:
            file = download(self.hub_name, CONFIG) if self.hub_name else Path(self.model, CONFIG)
            return dict(json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    @property
    def pixel_range(self) -> PixelRange | None:
        """The range that the caller's preprocessing states, or else a model of ours."""
        return getattr(self.preprocess or getattr(self.spec, "preprocess", None), "pixel_range", None)

    def load(self) -> "nn.Module":
        from torch import nn

        from tersa.adapt.checkpoints import loaded, read_checkpoint
        from tersa.adapt.fetch import build_model, fetch_model
        from tersa.deploy.loading import load

        checkpoint = None if self.weights is None else read_checkpoint(self.weights)
        if self.named and not self.saved:
            name, side = os.fspath(self.model), max(self.input_size) if self.input_size else None
            module = build_model(name, checkpoint, side) if checkpoint else fetch_model(name)
        else:
            module = load(self.model, runtime="torch") if self.named else self.model
            if not isinstance(module, nn.Module):
                raise TersaError(f"A model must be a name, a folder or an nn.Module, not {type(module).__name__}.")
            module = loaded(module, checkpoint) if checkpoint else module
        self.loading_notes[:] = checkpoint.notes if checkpoint else []
        if self.saved and self.for_inference:
            self.loading_notes.append("At another size, the folder's float32 weights run in PyTorch, in one stage.")
        return module


class Kind:
    """A subclass says which models it claims, and overrides what they can do. All else is refused."""

    takes: Literal["images", "text"] = "images"
    can_detect = False  # whether a detector can be trained on it
    examples: Sequence[Picture] = ()  # a job's pictures, on which the model's outputs can show what they are
    shows_paths = False  # whether the job asks which of them a draft answered

    def __init__(self, given: Given) -> None:
        self.given, self.name = given, public_name(given.model)

    @classmethod
    def claims(cls, given: Given) -> bool:
        raise NotImplementedError

    @property
    def gives(self) -> Literal["vectors", "boxes", "text"]:
        """A vector is an image's logits, or its embedding."""
        return "boxes" if getattr(self.given.spec, "detects", False) else "vectors"

    @property
    def paths(self) -> tuple[Path, ...]:
        """The folders or files that it is read from, and that no job may replace."""
        model = self.given.model
        return (Path(model).resolve(),) if self.given.named and Path(model).is_dir() else ()

    def checksum(self) -> str | None:
        """Hashes weights that are not those of a PyTorch module."""
        return None

    def cannot_serve(self, needed: str) -> Unsupported:
        """Makes the error for a job that needs another kind. `needed` is a key of ADVICE."""
        if self.takes == "text" and needed != "a causal language model":
            needed = "an image model"
        return Unsupported(f"{self.name} is not {needed}, which this job needs.", ADVICE[needed])

    def runner(self, batch: int | None, device: str, threads: int | None) -> Runner:
        """Opens it for inference, for a caller that has set torch's threads."""
        raise self.cannot_serve("an image model")

    @contextmanager
    def running(self, batch: int | None, device: str | None, threads: int | None) -> Iterator[Runner]:
        from tersa.models.devices import torch_threads

        with torch_threads(threads):
            yield self.runner(batch, device or "cpu", threads)

    def module(self) -> Any:
        """Our own form of it, in float32 on the CPU. It may be the user's live module, so leave it unchanged."""
        raise self.cannot_serve("a PyTorch model")

    def explained(self) -> Any:
        """What `saliency` takes: a model with a `spec`, a `preprocess`, and `labels` that may be changed."""
        return copy.deepcopy(self.module()).eval()

    def notes(self) -> tuple[str, ...]:
        """What was assumed to make `module()`."""
        return ()

    def export(self) -> bytes | None:
        """Its float32 ONNX file, if it has one."""
        return None

    def save(self, folder: Path) -> None:
        """Saves it as it would be deployed, but unchecked, so that its costs can be measured."""
        from tersa.deploy.result import Saved

        onnx = self.export()
        Saved(self.module(), onnx_files(onnx) if onnx else {}, "fp32", 1, {}).write(folder)

    def for_timing(self, scratch: Path) -> "Kind":
        """What `bench` measures in its place. It may be saved to `scratch`."""
        return self

    def saliency(self, module: Any, picture: np.ndarray, label: int | None) -> tuple["Saliency", np.ndarray, Any]:
        """What `explained()` sees in a picture, the part of it that was read, and more panels to draw."""
        raise self.cannot_serve("a PyTorch model")

    def student(self) -> Any:
        """A network or a ViT of ours, to make a draft from. It may be the user's live module, so leave it unchanged."""
        raise self.cannot_serve("a PyTorch model")

    def backbone(self, pretrained: bool) -> Any:
        """A network to build a detector on or, if it has no weights, its spec."""
        raise self.cannot_serve("a CNN")

    def original(self) -> "Original":
        """Any image model, as its own library runs it."""
        raise self.cannot_serve("a PyTorch model")

    def source(self) -> "Source":
        """A vision transformer, as its own library runs it."""
        raise self.cannot_serve("a vision transformer")
