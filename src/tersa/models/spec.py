"""A vision model as plain data. Nothing here needs torch, so a saved model can run without importing it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, InstanceOf, NonNegativeInt, PositiveFloat, model_validator

from tersa.models.network_spec import NetworkSpec
from tersa.models.outputs import OutputActivation, TaskName
from tersa.models.preprocess import Preprocess
from tersa.models.sequence.spec import Mixing

MAX_SIZE, MAX_DEPTH = 2**20, 1024

Size = Annotated[int, Field(gt=0, le=MAX_SIZE)]
Run = Callable[[np.ndarray], np.ndarray]  # a model in any runtime: a batch of pixels in, its outputs out
Route = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # likewise, and whether a draft gave each row
Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "silu", "relu"]
# The last two pool nothing: they give the prefix, or all tokens, with each merged one copied back to its patches.
Pooling = Literal["class", "two_tokens", "mean", "class_and_mean", "attention", "prefix", "tokens"]


class PositionTable(BaseModel, frozen=True, extra="forbid"):
    """The grid that a ViT's positions were learned on, and how its library resamples them for another."""

    grid: tuple[Size, Size]
    mode: Literal["bicubic", "bilinear"] = "bicubic"
    antialias: bool = True


class Architecture(BaseModel, frozen=True, extra="forbid"):
    """The sizes and switches that tell the supported ViT families apart."""

    image_size: tuple[Size, Size]
    patch_size: tuple[Size, Size]
    width: Size
    depth: int = Field(gt=0, le=MAX_DEPTH)
    heads: Size
    mlp_width: Size
    prefix: int = Field(ge=0, le=MAX_SIZE)  # class, distillation and register tokens
    class_token: bool = True
    activation: Activation = "gelu"
    gated_mlp: bool = False
    norm_eps: PositiveFloat = 1e-6
    input_norm: bool = False
    final_norm: Literal["before_pooling", "after_pooling", "none"] = "before_pooling"
    pooling: Pooling = "class"
    pool_prefix: bool = False  # whether mean and attention pooling also read the prefix
    pool_mlp_width: Size | None = None
    outputs: Size | None = None  # the width of the linear head, if there is one
    head_widths: tuple[tuple[Size, Size], ...] = ()  # per block, of keys and values, once narrowed
    channels: Size = 3
    norm: Literal["layer", "rms"] = "layer"
    patch_norm: bool = False  # before the positions are added
    qk_norm: bool = False  # of each head's queries and keys
    attention_norm: bool = False  # before attention's output layer
    mlp_norm: bool = False  # before the MLP's second layer
    rotary: Literal["halves", "interleaved"] | None = None  # which channels of a head turn together
    relative_bias: bool = False
    pool_heads: Size | None = None  # if attention pooling has another number than the blocks
    pool_mlp: bool = True
    projection: Size | None = None  # the width of a linear layer between the pooling and the head
    cosine_head: bool = False  # the head reads a vector of length one, as in a zero-shot classifier
    mixing: Mixing | None = None  # what takes the place of the blocks' own attention
    any_size: PositionTable | None = None  # with this, the positions are resampled for each input

    def head_widths_of(self, block: int) -> tuple[int, int]:
        return self.head_widths[block] if self.head_widths else (self.width // self.heads,) * 2

    @property
    def grid(self) -> tuple[int, int]:
        return self.image_size[0] // self.patch_size[0], self.image_size[1] // self.patch_size[1]

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def position_grid(self) -> tuple[int, int]:
        """The grid of the weights' positions."""
        return self.any_size.grid if self.any_size else self.grid

    @property
    def tokens_read(self) -> int | None:
        """How many leading tokens the pooling reads, or None if it reads the patches too."""
        return {"class": 1, "two_tokens": 2, "prefix": self.prefix}.get(self.pooling)

    @property
    def pools(self) -> bool:
        return self.pooling not in ("prefix", "tokens")

    @property
    def follows_patches(self) -> bool:
        """Whether it must know which token holds each patch."""
        return bool(self.rotary) or self.relative_bias or self.pooling == "tokens"

    @property
    def pooled_width(self) -> int:
        return self.width * (2 if self.pooling in ("two_tokens", "class_and_mean") else 1)


class Clca(BaseModel, frozen=True, extra="forbid"):
    """Cross-layer cache aggregation (arXiv 2501.00243), with a switch for each part."""

    stages: tuple[Size, ...]  # the blocks, counted from 1, at which the reductions begin
    register_token: bool = True
    cached: tuple[Literal["mean", "register"], ...] = ("mean", "register")  # per block; empty for no cache
    late_fill: bool = False  # a control: the cache is filled from the tokens that a reduction has left
    head: bool = True

    def releases(self, depth: int) -> list[int]:
        """Per block, how many tokens join the sequence from the cache after it."""
        counts, last = [0] * depth, 1
        for block in sorted({*self.stages, depth - 1} - {0}):
            counts[block - 1], last = (block - last) * len(self.cached), block
        return counts


class Reduction(BaseModel, frozen=True, extra="forbid"):
    """Which work is skipped."""

    reducer: str | None = None
    schedule: tuple[Size, ...] = ()  # patch tokens left after each block but the last
    shortcut: bool = True  # the last block computes only the tokens that are read
    head_blocks: tuple[Size, ...] = ()  # counted from 1; a linear layer reads them, and corrects the output

    def steps(self, architecture: Architecture) -> list[tuple[int, int]]:
        """Per block, how many patch tokens enter and how many leave."""
        counts = [architecture.patches, *(self.schedule or [architecture.patches] * (architecture.depth - 1))]
        return list(zip(counts, [*counts[1:], counts[-1]], strict=True))


@dataclass(frozen=True, eq=False)
class Step:
    """A part of the user's own module, as it runs in PyTorch and as it was traced."""

    run: Callable[[Any], Any]
    traced: Any
    shape: tuple[int, ...]  # of its output, for one image


@dataclass(frozen=True, eq=False)
class Wrapper:
    """What the user's own module does before and after a ViT's blocks. It is code, so only ONNX can save it."""

    before: Step | None  # from the module's input to the ViT's
    after: Step | None  # from all of the last block's tokens to the module's output

    def spread(self, arch: Architecture) -> list[int]:
        """Says which of a ViT's tokens stands in each place that `after` takes. Unread patches are absent."""
        patches = range(arch.prefix, arch.prefix + arch.patches) if arch.pooling == "tokens" else [0] * arch.patches
        return [*range(arch.prefix), *patches]


class Spec(BaseModel, frozen=True, extra="forbid"):
    """Everything about a ViT except its weights."""

    architecture: Architecture
    reduction: Reduction = Reduction()
    preprocess: Preprocess
    labels: tuple[str, ...] | None = None  # None for an embedding model
    task: TaskName | None = None  # None if nothing states what the outputs mean
    clca: Clca | None = None
    fitted: bool = False  # the weights were fitted to this reduction or attention, so no reduction may take its place
    drafts: "tuple[DraftSpec, ...]" = ()  # with any, the other fields describe the fallback
    close_call: FiniteFloat | None = None  # with a smaller gap between its two best logits, the original answers
    wrapper: InstanceOf[Wrapper] | None = Field(None, exclude=True)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if not self.wrapper and self.preprocess.shape != (self.architecture.channels, *self.architecture.image_size):
            raise ValueError("the preprocessing and the architecture differ in image size or channels")
        if self.labels is not None and len(self.labels) != self.outputs:
            raise ValueError("there must be one label per output")
        if len(self.architecture.head_widths) not in (0, self.architecture.depth):
            raise ValueError("there must be one pair of head widths per block")
        if any(draft.classes != len(self.labels or ()) for draft in self.drafts):
            raise ValueError("a draft must have the model's classes")
        if (blocks := self.reduction.head_blocks) and (self.clca or len(self.output_shape) > 1):
            raise ValueError("only a vector can be corrected, and not under CLCA")
        if blocks != tuple(block for block in range(self.architecture.depth + 1) if block in blocks):
            raise ValueError("the head's blocks must be the model's, in order")
        if self.architecture.mixing and (self.reduction.schedule or self.clca):
            raise ValueError("token reduction and CLCA need the ViT's own attention")
        if self.clca is not None:
            if any(stage >= self.architecture.depth for stage in self.clca.stages):
                raise ValueError("CLCA's stages must come before the last block")
            if "register" in self.clca.cached and not self.clca.register_token:
                raise ValueError("CLCA cannot cache a register that it does not have")
            if self.clca.head and not self.architecture.outputs:
                raise ValueError("CLCA's head needs outputs")
        return self

    @property
    def cascade(self) -> bool:
        """Whether it has several stages, so that its time depends on the image."""
        return bool(self.drafts) or self.close_call is not None

    @property
    def detects(self) -> bool:
        return False

    @property
    def activation(self) -> None:
        """It gives logits."""

    @property
    def outputs(self) -> int | None:
        """The width of the head, if there is one."""
        if self.wrapper and self.wrapper.after:
            return self.output_shape[0] if len(self.output_shape) == 1 else None
        return self.architecture.outputs

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one image's output."""
        arch = self.architecture
        if self.wrapper and self.wrapper.after:
            return self.wrapper.after.shape
        if not arch.pools:
            return arch.tokens_read or arch.prefix + arch.patches, arch.width
        return (arch.outputs or arch.pooled_width,)

    def without_wrapper(self) -> Self:
        size, channels = self.architecture.image_size, self.architecture.channels
        preprocess = self.preprocess.model_copy(update={"crop": size}).with_channels(channels)
        reduction = self.reduction.model_copy(update={"head_blocks": ()}) if self.wrapper else self.reduction
        return self.model_copy(update={"wrapper": None, "preprocess": preprocess, "reduction": reduction})

    @property
    def aggregates(self) -> bool:
        """Whether CLCA's head takes the place of the final norm, the pooling and the linear head."""
        return self.clca is not None and self.clca.head

    @property
    def protected(self) -> list[int]:
        """Per block, the leading tokens that are not patches: the prefix, CLCA's register, and what its cache gave."""
        arch = self.architecture
        if self.clca is None:
            return [arch.prefix] * arch.depth
        return list(accumulate(self.clca.releases(arch.depth)[:-1], initial=arch.prefix + self.clca.register_token))

    @property
    def queries_in_last_block(self) -> int | None:
        if not self.reduction.shortcut:
            return None
        return (1 if self.architecture.class_token else None) if self.aggregates else self.architecture.tokens_read


class Limits(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The most of each kind of uncertainty with which a draft still answers."""

    margin: float = 0.0  # the second logit minus the first; for a ViT, over the features' mean squared residual
    unfamiliar: float = 0.0  # the length of the features outside the training images' principal directions
    degraded: float = 0.0  # the highest score for blur, darkness, compression or noise
    rare: float = 0.0  # a rare class's highest logit minus the first, or a rare label's own logit

    @property
    def values(self) -> list[float]:
        return [self.margin, self.unfamiliar, self.degraded, self.rare]


class MapShape(BaseModel, frozen=True, extra="forbid"):
    """An output with some numbers at each position of the picture."""

    shape: tuple[Size, ...]
    layout: Literal["plane", "channels_first", "channels_last"]

    @property
    def grid(self) -> tuple[int, ...]:
        return self.shape[:2] if self.layout == "channels_last" else self.shape[-2:]

    @property
    def channels(self) -> int:
        return {"plane": 1, "channels_first": self.shape[0], "channels_last": self.shape[-1]}[self.layout]

    def planes(self, output: np.ndarray) -> np.ndarray:
        """Views one image's output as (channels, rows, columns)."""
        return np.moveaxis(output, 2, 0) if self.layout == "channels_last" else output.reshape(-1, *self.grid)


class Scale(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A draft's quantities, or a map's logits, are its raw outputs times `std`, plus `mean`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class DraftSpec(BaseModel, frozen=True, extra="forbid"):
    """A small model, and when it may answer."""

    trunk: Spec | NetworkSpec  # with no labels, a new head reads the taps; with labels, it has a head of its own
    taps: tuple[NonNegativeInt, ...] | tuple[str, ...]  # a ViT's blocks, or a network's modules, that give features
    classes: Size  # or quantities; in a map, at each position
    directions: Size = 1  # that the features of the training images mostly lie in
    rare: tuple[NonNegativeInt, ...] = ()  # the classes that `limits.rare` watches
    limits: Limits = Limits()
    multilabel: bool = False  # each output is a decision of its own
    scale: Scale | None = None  # unless they are an image's logits
    map: MapShape | None = None  # that a decoder gives
    activation: OutputActivation | None = None  # that a map or a quantity ends in
    score_power: PositiveFloat | None = None  # to which a detector's scores are raised, to be on the original's scale

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        trunk = self.trunk
        if trunk.cascade or len(trunk.labels or range(self.classes)) != self.classes:
            raise ValueError("a draft's trunk must be a plain model of its classes")
        if self.classes < 2 and self.decides and not self.multilabel:
            raise ValueError("a draft needs two classes")
        if self.scale and not len(self.scale.mean) == len(self.scale.std) == self.classes:
            raise ValueError("a draft needs one scale for each output")
        if isinstance(trunk, Spec):
            blocks = [block for block in range(trunk.architecture.depth) if block in self.taps]
            if trunk.clca or not blocks or list(self.taps) != blocks:
                raise ValueError("a draft's taps must be the blocks of a ViT without CLCA, in order")
        if any(index >= self.classes for index in self.rare):
            raise ValueError("a rare class must be one of the draft's")
        return self

    @property
    def new_head(self) -> bool:
        return self.trunk.labels is None and not self.map

    @property
    def decides(self) -> bool:
        """Whether its logits show how sure it is of an image. If not, only its guards stop it."""
        return not (self.scale or self.map or self.trunk.detects)

    @property
    def size(self) -> tuple[int, int]:
        """The size of the picture that the trunk reads."""
        return self.trunk.architecture.image_size if isinstance(self.trunk, Spec) else self.trunk.preprocess.crop


def output_name(spec: Any) -> str:
    """Names the output of model.onnx."""
    if spec.detects:
        return "detections"
    return "logits" if spec.labels else "features" if len(spec.output_shape) > 1 else "embedding"


Spec.model_rebuild()
