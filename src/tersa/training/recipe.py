"""The options of training: what all tasks share, and what each adds. `tersa train` and study files take them."""

import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator

from tersa.data.augment import Augment
from tersa.errors import TersaError
from tersa.models.attentions import NO_ATTENTION, checked_mixing, saved_name
from tersa.models.bit_depth import PixelRange, read_pixel_range
from tersa.models.checked import checked
from tersa.models.network_spec import Head
from tersa.models.rebuild import at_image_size
from tersa.models.schedules import DEFAULT_KEEP_RATE, DEFAULT_REDUCER, staged_schedule, stages
from tersa.models.sequence.spec import MAX_DECODER_STEPS, MAX_MEASUREMENTS, DecoderName, Mixing, PhiName
from tersa.models.spec import Clca, Reduction, Spec
from tersa.models.swapped import check_unreduced, with_attention
from tersa.nn.reducers import find_reducer
from tersa.options import MAX_BATCH, beside, read_toml, refuse_options
from tersa.training.cluster import Precision

RECIPE_VERSION = 1
NAME_A_MODEL = "teacher", "tokenizer"

Prefill = Literal["exact", "streaming"]


class Recipe(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The options of every task. None leaves the choice to Tersa. `tersa train --help` says what each means.

    These defaults are a ViT's, and checkpoints record what differs from them. `with_defaults` gives other models'.
    """

    epochs: int | None = Field(None, ge=1, le=100_000)
    batch: int = Field(32, ge=1, le=16 * MAX_BATCH)
    learning_rate: float = Field(1e-4, gt=0)
    weight_decay: float = Field(0.05, ge=0)
    precision: Precision | None = None
    seed: int = Field(0, ge=0, lt=2**32)

    @classmethod
    def of(cls, options: "Options", subject: str) -> Self:
        """An option that this class has no field for is refused."""
        if others := [name for name in options.model_dump(exclude_defaults=True) if name not in cls.model_fields]:
            raise TersaError(f"The option {others[0]} does not apply to {subject}. Leave it out.")
        return cls(**options.model_dump(include=set(cls.model_fields), exclude_unset=True))

    def with_defaults(self, **defaults: Any) -> Self:
        given = {name for name in self.model_fields_set if getattr(self, name) is not None}
        return self.model_copy(update={name: value for name, value in defaults.items() if name not in given})

    def given(self, names: Iterable[str]) -> dict[str, Any]:
        return self.model_dump(include=set(names), exclude_none=True)

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Refuses options that apply only with some values of the others."""
        refuse_options(reason, **self.given(names))


class ImageRecipe(Recipe):
    head: Head | None = None
    image_size: int | None = Field(None, gt=0)
    augment: Augment | None = None
    freeze: bool | None = None
    views: int = Field(8, ge=1)
    max_images: int | None = Field(None, ge=2)
    pixel_range: PixelRange | None = None

    _read_range = field_validator("pixel_range", mode="before")(read_pixel_range)


class ClassRecipe(ImageRecipe):
    teacher: str | None = None
    label_smoothing: float = Field(0.1, ge=0, lt=1)
    randaugment: int = Field(0, ge=0, le=30)
    mixup: float = Field(0, ge=0, le=1)


class CsatRecipe(Recipe):
    phi: PhiName | None = None
    decoder: Literal[DecoderName, "basis-pursuit"] | None = None
    decoder_steps: int | None = Field(None, ge=1, le=MAX_DECODER_STEPS)


class MixingRecipe(CsatRecipe):
    attention: str | None = None
    measurements: int | None = Field(None, ge=1, le=MAX_MEASUREMENTS)

    def mixing(self, base: Mixing) -> Mixing:
        """The base's attention, changed by the options."""
        mixing = checked_mixing(base.model_dump() | self.given(Mixing.model_fields))
        if mixing.attention != "csat":
            unused = ["phi", "decoder", "decoder_steps"] + ["measurements"] * (mixing.attention in ("full", "reuse"))
            self.refuse(unused, "the attention is not csat")
        return mixing


class ViTRecipe(ClassRecipe, MixingRecipe):
    reducer: str | None = None
    keep_rate: float | None = Field(None, gt=0, le=1)
    clca: bool = False
    clca_cache: bool | None = None
    clca_head: bool | None = None
    clca_register: bool | None = None
    clca_mean: bool = True
    clca_late_fill: bool = False

    def clca_at(self, blocks: tuple[int, ...]) -> Clca | None:
        """Builds CLCA's spec. By default `clca` sets the cache and the head, and the cache sets the register."""
        cache = self.clca if self.clca_cache is None else self.clca_cache
        head = self.clca if self.clca_head is None else self.clca_head
        register = cache if self.clca_register is None else self.clca_register
        if cache and not (register or self.clca_mean):
            raise TersaError("With no mean and no register, CLCA's cache would be empty. Turn clca_cache off instead.")
        if not cache and (self.clca_late_fill or not self.clca_mean):
            raise TersaError("clca_mean and clca_late_fill set how CLCA's cache is filled. Turn clca or clca_cache on.")
        if not (cache or head or register):
            return None
        cached = [kind for kind, on in (("mean", self.clca_mean), ("register", register)) if cache and on]
        return Clca(stages=blocks, register_token=register, cached=cached, late_fill=self.clca_late_fill, head=head)

    def spec(self, base: Spec, classes: tuple[str, ...]) -> Spec:
        """The model to train. The options alone set its reduction and its CLCA, whatever the base had."""
        base = at_image_size(base, self.image_size) if self.image_size else base
        arch, reduction = base.architecture.model_copy(update={"outputs": len(classes)}), Reduction()
        arch = arch if arch.pools else arch.model_copy(update={"pooling": "mean"})
        arch = with_attention(arch, self.given(Mixing.model_fields))
        if self.reducer or self.keep_rate or self.clca_at(()):
            check_unreduced(arch)
        if self.reducer or self.keep_rate:
            reducer = self.reducer or DEFAULT_REDUCER
            schedule = staged_schedule(arch, reducer, self.keep_rate or DEFAULT_KEEP_RATE)
            if set(schedule) - {arch.patches}:
                reduction = Reduction(reducer=reducer, schedule=schedule)
        return Spec(
            architecture=arch,
            reduction=reduction,
            preprocess=base.preprocess.to_train(self.pixel_range),
            labels=classes,
            task="classify",
            clca=self.clca_at(stages(arch.depth)),
            fitted=bool(reduction.schedule or arch.mixing),
        )


class CnnRecipe(ImageRecipe):
    """A detector's."""

    attention: str | None = None
    gate: float | None = Field(None, ge=0, le=1)
    pretrained: bool = True


class CnnClassRecipe(CnnRecipe, ClassRecipe):
    pass


class PixelRecipe(CnnClassRecipe, MixingRecipe):
    pass


class ShapeRecipe(MixingRecipe):
    """Of a new language model."""

    context: int | None = Field(None, ge=2)
    width: int | None = Field(None, ge=2, le=16_384)
    window: int | None = Field(None, ge=1)
    summary: int | None = Field(None, ge=1)
    dropout: float | None = Field(None, ge=0, lt=1)


class CorpusRecipe(Recipe):
    context: int | None = Field(None, ge=2)
    tokenizer: str | None = None
    max_tokens: int | None = Field(None, ge=2)


class TextRecipe(CorpusRecipe, ShapeRecipe):
    pass


class KvRecipe(CorpusRecipe, CsatRecipe):
    kv_budget: int | None = None
    prefill: Prefill | None = "streaming"  # what a checkpoint means by none; the fit's own default is exact


class QuestionRecipe(Recipe):
    reducer: str | None = None
    keep_rate: float | None = Field(None, gt=0, le=1)
    kv_budget: int | None = None
    phi: PhiName | None = None
    prefill: Prefill | None = None
    image_size: int | None = Field(None, gt=0)
    tiles: bool = True
    max_images: int | None = Field(None, ge=2)


class ReadingRecipe(CsatRecipe):
    kv_budget: int | None = None
    max_images: int | None = Field(None, ge=2)


class Options(ViTRecipe, PixelRecipe, TextRecipe, QuestionRecipe, KvRecipe):
    """What the user gave, while the task is not yet known. Only `Recipe.of` should read most of it."""

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        check_keys(given, cls.model_fields)
        read_pixel_range(given.get("pixel_range"))  # for its own message
        options = checked(cls, {name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in given.items()})
        if options.reducer is not None:
            find_reducer(options.reducer)
        if options.attention not in (None, NO_ATTENTION):
            saved_name(str(options.attention), "block", "uniform", "vit", "sequence")
        if (clca := options.clca_at(())) and clca.head and options.batch == 1:
            raise TersaError("CLCA's head has BatchNorm, which cannot train on a batch of 1. Choose a larger batch.")
        return options


def read_recipe(path: Path) -> dict[str, Any]:
    """The options in a recipe file."""
    if not path.is_file():
        raise TersaError(f"{path} is not a file. Pass a recipe's TOML file.")
    try:
        options = read_toml(path, RECIPE_VERSION)
        options.pop("format_version", None)
        Options.checked(options)
    except TersaError as error:
        raise TersaError(f"{path}: {error}") from error
    return with_folders_beside(path.parent, options)


def with_folders_beside(folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Makes the options that name a folder relative to `folder`, where their file lies."""
    named = [key for key in NAME_A_MODEL if isinstance(options.get(key), str)]
    return options | {key: beside(folder, options[key]) for key in named}


def check_keys(given: Iterable[str], known: Iterable[str]) -> None:
    """Refuses an unknown option, and suggests the nearest known one."""
    names = list(known)
    for key in given:
        if key not in names:
            close = difflib.get_close_matches(key, names, 1)
            cure = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."
            raise TersaError(f"There is no option named {key!r}. {cure}")
