"""A vision model as plain data. Nothing here needs torch, so a saved model can run without importing it."""

from collections.abc import Callable
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tersa.models.preprocess import Preprocess

Run = Callable[[np.ndarray], np.ndarray]  # a model in any runtime: a batch of pixels in, its outputs out
Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "silu", "relu"]
Pooling = Literal["class", "two_tokens", "mean", "class_and_mean", "attention"]


class Architecture(BaseModel):
    """The sizes and switches that tell the supported ViT families apart."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    image_size: tuple[PositiveInt, PositiveInt]
    patch_size: tuple[PositiveInt, PositiveInt]
    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    mlp_width: PositiveInt
    prefix: NonNegativeInt  # class, distillation and register tokens
    class_token: bool = True
    activation: Activation = "gelu"
    gated_mlp: bool = False
    norm_eps: PositiveFloat = 1e-6
    input_norm: bool = False
    final_norm: Literal["before_pooling", "after_pooling", "none"] = "before_pooling"
    pooling: Pooling = "class"
    pool_prefix: bool = False  # whether mean and attention pooling also read the prefix
    pool_mlp_width: PositiveInt | None = None
    outputs: PositiveInt | None = None  # the width of the linear head, if there is one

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


class Reduction(BaseModel):
    """Which work is skipped."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    reducer: str | None = None
    schedule: tuple[PositiveInt, ...] = ()  # patch tokens left after each block but the last
    shortcut: bool = True  # the last block computes only the tokens that are read

    def steps(self, architecture: Architecture) -> list[tuple[int, int]]:
        """Per block, how many patch tokens enter and how many leave."""
        counts = [architecture.patches, *(self.schedule or [architecture.patches] * (architecture.depth - 1))]
        return list(zip(counts, [*counts[1:], counts[-1]], strict=True))


class Spec(BaseModel):
    """Everything about a model except its weights."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    architecture: Architecture
    reduction: Reduction = Reduction()
    preprocess: Preprocess
    labels: tuple[str, ...] | None = None  # None for an embedding model

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.preprocess.crop != self.architecture.image_size:
            raise ValueError("the preprocessing and the architecture differ in image size")
        if self.labels is not None and len(self.labels) != self.architecture.outputs:
            raise ValueError("there must be one label per output")
        return self

    @property
    def queries_in_last_block(self) -> int | None:
        return self.architecture.tokens_read if self.reduction.shortcut else None
