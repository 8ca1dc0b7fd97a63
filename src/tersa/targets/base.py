"""What `speedup` and a saved folder ask of a target."""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from tersa.graph.files import INPUT, Files
from tersa.models.runtime import Runtime
from tersa.models.spec import Run

if TYPE_CHECKING:
    from tersa.adapt.source import Original
    from tersa.targets.design import Design

# Those that change only the model, so that any runtime can have them.
MODEL_LEVERS = (
    "tersa.levers.shortcut:Shortcut",
    "tersa.levers.tokens:TokenReduction",
    "tersa.levers.head:RefittedHead",
    "tersa.levers.resolution:Resolution",
    "tersa.levers.decoder_layers:DecoderLayers",
)


class Target:
    name: ClassVar[str]  # for --target
    runtime: ClassVar[str]  # in reports
    files: ClassVar[tuple[str, ...]]  # all that it may write
    levers: ClassVar[tuple[str, ...]] = "tersa.levers.int8:Int8", *MODEL_LEVERS  # in the order of the search
    rounding: ClassVar[str] = "int8"  # the first of those, in words
    packages: ClassVar[tuple[str, ...]] = ()  # that a server needs for it, beside those for the default
    static_int8: ClassVar[bool] = True  # whether the ranges of activations must be fixed beforehand
    branches: ClassVar[bool] = True  # whether a file can hold a cascade of any length, and not only one draft
    cascades: ClassVar[bool] = True  # whether it serves one image at a time well enough for a cascade to pay
    takes_traced: ClassVar[bool] = True  # whether it takes more than Tersa's own ViT
    made_for: ClassVar[str] = "cpu"  # the kind of device; a saved folder opens on the CPU too
    device = "cpu"  # that `open` runs on

    def prepare(self, device: str | None) -> str:
        """Raises unless the runtime is here. From the user's --device, it returns where PyTorch works."""
        return device or self.device

    def version(self) -> str:
        """Returns the runtime's version."""
        raise NotImplementedError

    def needs(self, cascade: bool) -> tuple[str, ...]:
        """The files without which a folder is damaged."""
        return self.files

    def baseline(self, original: "Original") -> Run:
        """What a model for this target has to beat. Like that model, it pays for no wrapper of ours."""
        import torch

        from tersa.adapt.running import original_run

        return original.session or original_run(original, torch.device("cpu"))

    def build(self, design: "Design") -> Files:
        raise NotImplementedError

    def open(self, files: Files, threads: int | None, cascade: bool = False, workers: int = 1) -> Runtime:
        """The threads are shared among so many calls at a time."""
        raise NotImplementedError

    def opens_in_place(self, cascade: bool) -> bool:
        return False

    def open_in_place(self, folder: Path, threads: int | None, workers: int) -> Runtime:
        """Opens the files where they lie. That shows only their own outputs."""
        raise NotImplementedError

    def recipe(self, folder: str, cascade: bool, input_name: str = INPUT) -> str:
        """Python that gets `outputs` from the `pixels` of one image, without Tersa."""
        raise NotImplementedError
