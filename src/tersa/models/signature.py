"""How a user's own ONNX file is called. The file that replaces it is called in the same way."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveInt

InputType = Literal["float32", "float16", "float64", "uint8"]
OutputType = Literal["float32", "float16", "float64"]


class Signature(BaseModel, frozen=True, extra="forbid"):
    input: str
    input_type: InputType = "float32"
    channels_last: bool = False
    batch: PositiveInt | None = None  # if it is fixed
    output: str
    output_type: OutputType = "float32"
    output_shape: tuple[PositiveInt, ...] = ()  # for one image, with any axes of length one
    metadata: dict[str, str] = Field({}, exclude=True)  # which programs such as Ultralytics' read from the file

    @property
    def types(self) -> tuple[str, str]:
        return self.input_type, self.output_type

    def input_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For one image, from (channels, height, width)."""
        return (*shape[1:], shape[0]) if self.channels_last else shape

    def fed(self, pixels: np.ndarray) -> np.ndarray:
        """A float32 batch with its channels first, as the file takes it."""
        pixels = pixels.round().clip(0, 255) if self.input_type == "uint8" else pixels
        return np.ascontiguousarray(pixels.transpose(0, 2, 3, 1) if self.channels_last else pixels, self.input_type)
