"""A detector's input, whose size follows each picture's shape. Sizes are (height, width)."""

import math
from typing import Literal

from pydantic import BaseModel, PositiveInt

Sides = tuple[int, int]


class FreeSize(BaseModel, frozen=True, extra="forbid"):
    """The picture keeps its shape. Each library rounds its sides in its own way."""

    rounding: Literal["down", "nearest", "transformers"]
    longest: PositiveInt | None = None  # the limit on the longer side, where the size is the shorter one's
    multiple: PositiveInt = 1  # that each side is then rounded down to
    stride: PositiveInt = 1  # to a multiple of which the picture is padded

    def resized(self, height: int, width: int, size: int | Sides) -> Sides:
        """`size` is the shorter side, or else a height and a width to fit inside."""
        if self.rounding == "transformers" and isinstance(size, int):
            sides = self._by_transformers(height, width, size)
        else:
            rounded, scale = round if self.rounding == "nearest" else math.floor, self._scale(height, width, size)
            sides = rounded(height * scale), rounded(width * scale)
        rows, columns = (max(side // self.multiple, 1) * self.multiple for side in sides)
        return rows, columns

    def padded(self, sides: Sides) -> Sides:
        rows, columns = (math.ceil(side / self.stride) * self.stride for side in sides)
        return rows, columns

    def _scale(self, height: int, width: int, size: int | Sides) -> float:
        if isinstance(size, int):
            return min(size / min(height, width), (self.longest or math.inf) / max(height, width))
        return min(size[0] / height, size[1] / width)

    def _by_transformers(self, height: int, width: int, size: float) -> Sides:
        """The shorter side goes to the nearest pixel, and the longer one down."""
        shorter, longer = sorted((height, width))
        if self.longest and longer / shorter * size > self.longest:
            size = self.longest * shorter / longer
        if round(size) != shorter:
            shorter, longer = round(size), int(size * longer / shorter)
        return (longer, shorter) if width < height else (shorter, longer)
