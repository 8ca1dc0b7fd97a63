"""A vision model as plain data. Nothing here needs torch, so a saved model can run without importing it."""

from collections.abc import Callable
from itertools import accumulate
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, model_validator

from tersa.models.preprocess import Preprocess

MAX_SIZE, MAX_DEPTH = 2**20, 1024

Size = Annotated[int, Field(gt=0, le=MAX_SIZE)]
Run = Callable[[np.ndarray], np.ndarray]  # a model in any runtime: a batch of pixels in, its outputs out
Route = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # likewise, and whether a draft gave each row
Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "silu", "relu"]
TaskName = Literal["classify", "multilabel", "regression", "embedding"]
Pooling = Literal["class", "two_tokens", "mean", "class_and_mean", "attention"]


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

    def head_widths_of(self, block: int) -> tuple[int, int]:
        return self.head_widths[block] if self.head_widths else (self.width // self.heads,) * 2

    @property
    def grid(self) -> tuple[int, int]:
        return self.image_size[0] // self.patch_size[0], self.image_size[1] // self.patch_size[1]

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def tokens_read(self) -> int | None:
        """How many leading tokens the pooling reads, or None if it reads the patches too."""
        return {"class": 1, "two_tokens": 2}.get(self.pooling)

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

    def steps(self, architecture: Architecture) -> list[tuple[int, int]]:
        """Per block, how many patch tokens enter and how many leave."""
        counts = [architecture.patches, *(self.schedule or [architecture.patches] * (architecture.depth - 1))]
        return list(zip(counts, [*counts[1:], counts[-1]], strict=True))


class Spec(BaseModel, frozen=True, extra="forbid"):
    """Everything about a ViT except its weights."""

    architecture: Architecture
    reduction: Reduction = Reduction()
    preprocess: Preprocess
    labels: tuple[str, ...] | None = None  # None for an embedding model
    task: TaskName | None = None  # None if nothing states what the outputs mean
    clca: Clca | None = None
    fitted: bool = False  # the weights were fitted to this reduction, so no other may take its place
    draft: "DraftSpec | None" = None  # with one, the other fields describe the fallback

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.preprocess.crop != self.architecture.image_size:
            raise ValueError("the preprocessing and the architecture differ in image size")
        if self.labels is not None and len(self.labels) != self.architecture.outputs:
            raise ValueError("there must be one label per output")
        if len(self.architecture.head_widths) not in (0, self.architecture.depth):
            raise ValueError("there must be one pair of head widths per block")
        if self.draft is not None and self.draft.classes != len(self.labels or ()):
            raise ValueError("a draft must have the model's classes")
        if self.clca is not None:
            if any(stage >= self.architecture.depth for stage in self.clca.stages):
                raise ValueError("CLCA's stages must come before the last block")
            if "register" in self.clca.cached and not self.clca.register_token:
                raise ValueError("CLCA cannot cache a register that it does not have")
            if self.clca.head and not self.architecture.outputs:
                raise ValueError("CLCA's head needs outputs")
        return self

    @property
    def detects(self) -> bool:
        return False

    @property
    def outputs(self) -> int | None:
        """The width of the head, if there is one."""
        return self.architecture.outputs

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
    """The most of each kind of doubt with which a draft still answers."""

    margin: float = 0.0  # the second logit minus the first, over the mean square of the features' residual
    unfamiliar: float = 0.0  # the length of the features outside the training images' principal directions
    degraded: float = 0.0  # the highest score for blur, darkness, compression or noise
    rare: float = 0.0  # the highest logit of a rare class, minus the first

    @property
    def values(self) -> list[float]:
        return [self.margin, self.unfamiliar, self.degraded, self.rare]


class DraftSpec(BaseModel, frozen=True, extra="forbid"):
    """A smaller copy of a classifier, and when it may answer."""

    trunk: Spec  # with no labels, a new head reads the taps; with labels, it keeps the model's own head
    taps: tuple[Annotated[int, Field(ge=0)], ...] = Field(min_length=1)  # the blocks that give the features
    classes: int = Field(ge=2, le=MAX_SIZE)
    directions: Size = 1  # that the features of the training images mostly lie in
    rare: tuple[Annotated[int, Field(ge=0)], ...] = ()  # the classes that `limits.rare` watches
    limits: Limits = Limits()

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.trunk.draft or self.trunk.clca or len(self.trunk.labels or range(self.classes)) != self.classes:
            raise ValueError("a draft's trunk must be a plain ViT of its classes")
        if list(self.taps) != sorted(set(self.taps)) or self.taps[-1] >= self.trunk.architecture.depth:
            raise ValueError("a draft's taps must be its blocks, in order")
        if any(index >= self.classes for index in self.rare):
            raise ValueError("a rare class must be one of the draft's")
        return self

    @property
    def new_head(self) -> bool:
        return self.trunk.labels is None

    @property
    def features(self) -> int:
        arch = self.trunk.architecture
        return len(self.taps) * (1 + arch.class_token) * arch.width


Spec.model_rebuild()
