"""A model that exists only as an ONNX file, because its code is the user's own or another library's."""

from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from tersa.models.network_spec import DETECTIONS, USUAL_SCORE
from tersa.models.outputs import OutputActivation, TaskName
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Size

InputType = Literal["float32", "float16", "float64", "uint8"]
OutputType = Literal["float32", "float16", "float64"]


class ArgMax(BaseModel, frozen=True, extra="forbid"):
    """The last step of a file that gives a class's number in place of the scores."""

    axis: int
    output_type: Literal[InputType, "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"]
    output_shape: tuple[PositiveInt, ...]  # for one image


class Signature(BaseModel, frozen=True, extra="forbid"):
    input: str
    input_type: InputType = "float32"
    channels_last: bool = False
    batch: PositiveInt | None = None  # if it is fixed
    output: str
    output_type: OutputType = "float32"  # this and the next are of the scores, if an argmax follows them
    output_shape: tuple[PositiveInt, ...] = ()  # for one image, with any axes of length one
    output_has_batch: bool = True  # a file for one image may leave that axis out
    argmax: ArgMax | None = None
    takes_batches: bool = Field(False, exclude=True)  # whether it ran on any number of images, each by itself
    metadata: dict[str, str] = Field({}, exclude=True)  # which programs such as Ultralytics' read from the file

    @property
    def types(self) -> tuple[str, str]:
        return self.input_type, self.argmax.output_type if self.argmax else self.output_type

    def input_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Puts one image's (channels, height, width) in the file's order."""
        return (*shape[1:], shape[0]) if self.channels_last else shape

    def fed(self, pixels: np.ndarray) -> np.ndarray:
        """A float32 batch with its channels first, as the file takes it."""
        pixels = pixels.round().clip(0, 255) if self.input_type == "uint8" else pixels
        return np.ascontiguousarray(pixels.transpose(0, 2, 3, 1) if self.channels_last else pixels, self.input_type)


class TracedSpec(BaseModel, frozen=True, extra="forbid"):
    traced: str  # the name of the module's class
    preprocess: Preprocess
    output_shape: tuple[Size, ...] = Field(min_length=1, max_length=3)  # for one image
    labels: tuple[str, ...] | None = None
    task: TaskName | None = None  # None if nothing states what the outputs mean
    activation: OutputActivation | None = None  # that it ends in
    min_score: float = Field(USUAL_SCORE, ge=0, le=1)  # from which a detector's box is shown
    parameters: NonNegativeInt = 0
    gmacs: NonNegativeFloat = 0  # of the full model
    cascade: bool = False  # whether it has several stages
    draft_alone: bool = False  # whether it is a draft, whose second output says if its guards know the image
    signature: Signature | None = None  # of the user's own ONNX file, which this one keeps

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.labels is not None and len(self.labels) != self.outputs and self.task != "segment":
            raise ValueError("there must be one label per output")
        if self.detects and not (self.labels and self.output_shape == (DETECTIONS, 6)):
            raise ValueError(f"a detector needs labels, and {DETECTIONS} rows of 6 values")
        return self

    @property
    def detects(self) -> bool:
        return self.task == "detect"

    @property
    def outputs(self) -> int | None:
        """The length of the output, if it is a vector; or a detector's classes."""
        if self.detects:
            return len(self.labels or ())
        return self.output_shape[0] if len(self.output_shape) == 1 else None
