"""The options that describe a model. Every job that takes them gets them from here. It does not import torch."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from tersa.errors import TersaError
from tersa.models.network_spec import MAX_SIDE
from tersa.models.preprocess import Interpolation, Preprocess
from tersa.options import Statistics, flag_of, read_statistics

Classes: TypeAlias = str | os.PathLike[str] | Sequence[str]
Sides: TypeAlias = int | str | Sequence[int] | None  # one side, or a height and a width, as in 256 or "480,640"
Scores: TypeAlias = Literal["logits", "probabilities"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Usage:
    """How the user runs the model, where that is not its own default."""

    task: str | None = None
    weights: str | os.PathLike[str] | None = None
    classes: Classes | None = None
    output_name: str | None = None
    scores: Scores | None = None
    image_size: int | None = None
    resize: Sides = None
    crop: Sides = None
    letterbox: bool | None = None
    interpolation: Interpolation | None = None
    antialias: bool | None = None
    bgr: bool | None = None
    mean: Statistics = None
    std: Statistics = None
    preprocess: Preprocess | None = None

    def __post_init__(self) -> None:
        if self.image_size is not None and not (isinstance(self.image_size, int) and 1 <= self.image_size <= MAX_SIDE):
            raise TersaError(f"image-size must be a whole number from 1 to {MAX_SIDE}, not {self.image_size}.")
        for name, choices in ("scores", get_args(Scores)), ("interpolation", get_args(Interpolation)):
            if getattr(self, name) not in (*choices, None):
                raise TersaError(f"{name} must be one of {', '.join(choices)}; not {getattr(self, name)!r}.")
        if not isinstance(self.preprocess, Preprocess | None):
            raise TersaError(f"preprocess must be a tersa.Preprocess, not a {type(self.preprocess).__name__}.")
        if self.image_size and self.crop is not None:
            raise TersaError("--image-size and --crop both give the size of the model's input. Leave one out.")
        read_statistics(self.mean, self.std)
        _read_sides("resize", self.resize), _read_sides("crop", self.crop)

    @property
    def changes(self) -> dict[str, Any]:
        """The options that make it another model than the one that was saved."""
        return {one.name: getattr(self, one.name) for one in fields(Usage) if one.name != "task"}

    @property
    def features(self) -> bool:
        """Whether the model gives its tokens or its last map, and its head goes unused."""
        return self.task == "features"

    @property
    def has_statistics(self) -> bool:
        return self.mean is not None or self.std is not None

    @property
    def has_geometry(self) -> bool:
        """Whether the user says how a picture is brought to the input's size."""
        return bool(self.resize or self.crop or self.letterbox)

    @property
    def input_size(self) -> tuple[int, int] | None:
        """The height and the width, if the options state them."""
        resize = _read_sides("resize", self.resize)
        size = _read_sides("crop", self.crop) or self.image_size or (resize if isinstance(resize, tuple) else None)
        return (size, size) if isinstance(size, int) else size

    def applied(self, own: Preprocess) -> Preprocess:
        """The model's own preprocessing, with all that the options change."""
        preprocess = self.preprocess or own
        preprocess = preprocess.at_size(self.image_size) if self.image_size else preprocess
        named = {name: getattr(self, name) for name in ("interpolation", "antialias", "bgr")}
        update = {name: value for name, value in named.items() if value is not None} | self._geometry(preprocess)
        update |= {"free_size": None} if self.has_geometry else {}
        return preprocess.updated(**update).with_statistics(*read_statistics(self.mean, self.std))

    def _geometry(self, own: Preprocess) -> dict[str, Any]:
        if not self.has_geometry:
            return {} if self.letterbox is None else {"letterbox": False}
        resize, crop = _read_sides("resize", self.resize), self.input_size or own.crop
        if self.letterbox:
            return {"resize": resize or crop, "crop": crop, "keep_shape": False, "letterbox": True}
        if resize is None:  # the margin stays as it was
            margin = own.shortest_side / min(own.crop)
            height, width = (round(side * margin) for side in crop)
            return {"resize": (height, width), "crop": crop, "keep_shape": True, "letterbox": False}
        if (np.array(resize) < crop).any():
            raise TersaError(
                f"--resize {self.resize} leaves less than the input of {crop[0]}×{crop[1]}. Give a larger one, or a "
                "smaller --crop."
            )
        return {"resize": resize, "crop": crop, "keep_shape": False, "letterbox": False}


def _read_sides(name: str, given: Sides) -> int | tuple[int, int] | None:
    if given is None:
        return None
    parts = re.split(r"[,x×\s]+", given.lower().strip("()[] ")) if isinstance(given, str) else np.ravel(given)
    sides = [int(part) if re.fullmatch("[0-9]{1,9}", str(part)) else 0 for part in parts]
    if len(sides) not in (1, 2) or not all(1 <= side <= MAX_SIDE for side in sides):
        raise TersaError(
            f"{flag_of(name)} takes one side, or a height and a width as in 480,640, of up to {MAX_SIDE}; not {given}."
        )
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])
