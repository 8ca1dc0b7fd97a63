"""What `speedup` and a saved folder ask of a target."""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tersa.data.fast_decoding import FastDecoding, ReducedDecoding
from tersa.errors import TersaError
from tersa.graph.files import INPUT, Files
from tersa.models.runtime import Runtime
from tersa.models.spec import Run

if TYPE_CHECKING:
    from torch import nn

    from tersa.adapt.source import Original
    from tersa.models.build import AnyModel
    from tersa.targets.design import Design

# These change only the model, so that any runtime can have them.
VIT_LEVERS = "tersa.levers.shortcut:Shortcut", "tersa.levers.tokens:TokenReduction", "tersa.levers.head:RefittedHead"
TRACED_LEVERS = "tersa.levers.resolution:Resolution", "tersa.levers.decoder_layers:DecoderLayers"


class Target:
    name: ClassVar[str]  # for --target
    runtime: ClassVar[str]  # in reports
    files: ClassVar[tuple[str, ...]]  # all that it may write
    levers: ClassVar[tuple[str, ...]] = "tersa.levers.int8:Int8", *VIT_LEVERS, *TRACED_LEVERS  # as they are searched
    rounding: ClassVar[str] = "int8"  # the first of those, in words
    packages: ClassVar[tuple[str, ...]] = ()  # that a server needs for it, beside those for the default
    static_int8: ClassVar[bool] = True  # whether the ranges of activations must be fixed beforehand
    branches: ClassVar[bool] = True  # whether a file can hold a cascade of any length, and not only one draft
    gathers: ClassVar[bool] = False  # whether a stage runs its share of a batch at once, and not image by image
    takes_traced: ClassVar[bool] = True  # whether it takes more than Tersa's own ViTs and networks
    rounds_the_baseline: ClassVar[bool] = False  # whether the original is timed with the first lever's rounding
    made_for: ClassVar[str] = "cpu"  # the kind of device; a saved folder opens on the CPU too
    device = "cpu"  # that `open` runs on

    def usual_device(self) -> str:
        """Where a saved folder runs, unless the user says."""
        return "cpu"

    def prepare(self, device: str | None) -> str:
        """Raises unless the runtime is here. From the user's --device, it returns where PyTorch works."""
        return device or self.device

    def decoding(self) -> FastDecoding:
        return ReducedDecoding()

    def version(self) -> str:
        """Returns the runtime's version."""
        raise NotImplementedError

    def needs(self, cascade: bool) -> tuple[str, ...]:
        """The files without which a folder is damaged."""
        return self.files

    def baselines(self, original: "Original", own: "AnyModel | None", pixels: np.ndarray) -> dict[str, Run]:
        """The forms of the original that a model has to beat on such pixels, by how they run.

        Like that model, they pay for no wrapper of ours. `own` is the original as a model of ours.
        """
        import torch

        from tersa.adapt.running import original_run

        if original.session:
            return {f"in {original.library}": original.session}
        return {f"in {original.library} on PyTorch, in float32": original_run(original, torch.device("cpu"))}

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

    def modules(self, files: Files) -> list["nn.Module"]:
        """Each stage in PyTorch, for the user to export."""
        raise TersaError(f"A folder of the target {self.name} has no stages to export. Use its files as they are.")

    def recipe(self, folder: str, cascade: bool, input_name: str = INPUT) -> str:
        """Python that gets `outputs` from the `pixels` of one image, without Tersa if that can be."""
        raise NotImplementedError
