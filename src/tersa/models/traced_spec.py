"""A model that exists only as an ONNX file, because its code is the user's own or another library's."""

from typing import Self

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, model_validator

from tersa.models.activation import OutputActivation
from tersa.models.preprocess import Preprocess
from tersa.models.signature import Signature
from tersa.models.spec import Size
from tersa.models.task_name import TaskName


class TracedSpec(BaseModel, frozen=True, extra="forbid"):
    traced: str  # the name of the module's class
    preprocess: Preprocess
    output_shape: tuple[Size, ...] = Field(min_length=1, max_length=3)  # for one image
    labels: tuple[str, ...] | None = None
    task: TaskName | None = None  # None if nothing states what the outputs mean
    activation: OutputActivation | None = None  # that it ends in
    parameters: NonNegativeInt = 0
    gmacs: NonNegativeFloat = 0  # of the full model
    cascade: bool = False  # whether it has several stages
    draft_alone: bool = False  # whether it is a draft, whose second output says if its guards know the image
    signature: Signature | None = None  # of the user's own ONNX file, which this one keeps

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.labels is not None and len(self.labels) != self.outputs and self.task != "segment":
            raise ValueError("there must be one label per output")
        return self

    @property
    def detects(self) -> bool:
        return False

    @property
    def outputs(self) -> int | None:
        """The length of the output, if it is a vector."""
        return self.output_shape[0] if len(self.output_shape) == 1 else None
