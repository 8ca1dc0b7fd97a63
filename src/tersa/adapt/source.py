"""The user's model as its own library runs it and, if it is a ViT, how to rebuild it as ours."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from tersa.errors import TersaError, Unsupported, first_line
from tersa.models.outputs import TaskName, check_finite
from tersa.models.spec import PositionTable, Run, Spec
from tersa.models.traced_spec import TracedSpec

FAMILIES = {
    "transformers": "ViT, DeiT, BEiT, MAE, I-JEPA, DINOv2, DINOv3, and the vision towers of CLIP, SigLIP, SigLIP 2 "
    "and AIMv2",
    "timm": "VisionTransformer, Eva (EVA-02, DINOv3, Perception Encoder), Beit and NaFlexVit",
    "torchvision": "VisionTransformer",
}
SUPPORTED = "Tersa supports " + "; ".join(f"from {library}, {models}" for library, models in FAMILIES.items())
SUPPORTED += ". `speedup`, `predict` and `eval` take any other image model too, and `train` takes timm's CNNs."
UNSTATED = "does not state its preprocessing"
STATE_IT = "For another, pass --resize, --crop, --mean and --std."
OUTPUT_TOLERANCE = 1e-3  # of an import, relative; rounding gives about 1e-6

PROBLEM_TYPES: dict[str | None, TaskName] = {  # how a config of transformers states what the outputs mean
    "single_label_classification": "classify",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}

Weights = dict[str, Tensor]
Module = TypeVar("Module", bound=nn.Module)


def unsupported(what: str) -> Unsupported:
    """Makes the error for a model that no importer takes."""
    return Unsupported(f"{what} is not supported.", SUPPORTED)


@dataclass(frozen=True, kw_only=True)
class Original:
    """Any model from a batch of images to one tensor."""

    library: str
    module: nn.Module
    spec: Spec | TracedSpec
    forward: Callable[[nn.Module, Tensor], Tensor] = lambda module, pixels: module(pixels)
    transform: Callable[[Image.Image], Tensor] | None = None  # the model's own preprocessing, to check ours against
    notes: tuple[str, ...] = ()
    session: Run | None = None  # of a file, which runs with no PyTorch around it

    def __call__(self, pixels: Tensor) -> Tensor:
        with inference(self.module):
            return self.forward(self.module, pixels)

    def stated(self, **fields: object) -> Self:
        return replace(self, spec=self.spec.model_copy(update=fields))

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def with_cosine_head(self, weight: Tensor, bias: Tensor) -> Self:
        """A linear layer on its embedding, which is first scaled to length one."""

        def forward(module: nn.Module, pixels: Tensor) -> Tensor:
            embedding = F.normalize(self.forward(module, pixels))
            return F.linear(embedding, weight.to(embedding), bias.to(embedding))

        return replace(self, forward=forward).with_outputs(weight, bias)

    def with_outputs(self, weight: Tensor, bias: Tensor) -> Self:
        return self.stated(output_shape=(len(weight),))


@dataclass(frozen=True, kw_only=True)
class Source(Original):
    """A vision transformer."""

    spec: Spec
    weights: Callable[[], Weights]
    parts: dict[str, nn.Module] = field(default_factory=dict)  # of `module`, by our names for them
    # The positions as they were learned, if the spec's are resampled from them.
    position_table: Callable[[], tuple[PositionTable, Tensor]] | None = None

    def for_any_size(self) -> Self:
        """Returns the source of a ViT that resamples its positions for each input, as its own library does."""
        arch = self.spec.architecture
        if arch.any_size:
            return self
        if self.position_table is None:
            return self.stated(architecture=arch.model_copy(update={"any_size": PositionTable(grid=arch.grid)}))
        table, positions = self.position_table()
        sized = self.stated(architecture=arch.model_copy(update={"any_size": table}))
        return replace(sized, weights=lambda: self.weights() | {"positions": positions})

    def with_outputs(self, weight: Tensor, bias: Tensor) -> Self:
        """What was its head becomes the projection."""
        arch = self.spec.architecture
        arch = arch.model_copy(update={"projection": arch.outputs, "outputs": len(weight), "cosine_head": True})

        def weights() -> Weights:
            own = {name.replace("head.", "projection."): tensor for name, tensor in self.weights().items()}
            return own | {"head.weight": weight, "head.bias": bias}

        return replace(self.stated(architecture=arch), weights=weights)


class FunctionModule(nn.Module):
    """A function of a module and one tensor, as a module that `torch.export` takes."""

    def __init__(self, module: nn.Module, function: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self.module, x)


def training_parts(module: nn.Module) -> list[nn.Module]:
    """Lists the parts that are in training mode."""
    return [part for part in module.modules() if part.training]


@contextmanager
def inference(module: nn.Module, training: list[nn.Module] | None = None) -> Iterator[None]:
    """Runs a user's live module without gradients or dropout, and leaves each part in the mode that it had.

    A caller that knows which parts are `training` spares it the search for them.
    """
    training = training_parts(module) if training is None else training
    for part in training:
        part.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for part in training:
            part.training = True


def sharing_weights(module: Module, frozen: bool = True) -> Module:
    """Returns a copy whose parts may be replaced. It shares the weights' memory, and learns only if not `frozen`."""
    shared = {id(one): nn.Parameter(one.data, one.requires_grad and not frozen) for one in module.parameters()}
    return copy.deepcopy(module, shared)


def reproduces(expected: Tensor, actual: Tensor) -> bool:
    """Whether an import gives the original's output."""
    check_finite(expected, "The model's own output")
    return expected.shape == actual.shape and bool((actual - expected).norm() <= OUTPUT_TOLERANCE * expected.norm())


@contextmanager
def loading(what: str, cure: str) -> Iterator[None]:
    """Turns whatever a library raises for missing or damaged files into one message."""
    try:
        yield
    except (TersaError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own
        raise TersaError(f"Could not load {what}: {first_line(error).rstrip('.')}. {cure}") from error
