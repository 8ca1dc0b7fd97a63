"""A convolutional network as plain data. Nothing here needs torch."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from tersa.models.outputs import TaskName
from tersa.models.preprocess import Preprocess
from tersa.models.sequence.spec import MAX_PIXEL_SIDE, PIXEL_MODEL, Mixing

Head = Literal["linear", "fcos", "mask-rcnn"]

MAX_SIDE = 4096
# A detector gives (B, DETECTIONS, columns), best first. A row whose score is 0 is padding.
DETECTIONS = 300
BOX, SCORE, LABEL, MASK = slice(4), 4, 5, slice(6, None)  # xmin, ymin, xmax, ymax, in the input's pixels
LABELLED, CROWD = 2.0, -1.0  # no model's scores: those of a true box, and of a region of many objects
USUAL_SCORE = 0.5  # from which a box is shown, unless the model states another
MASK_SIDE = 28  # a mask is this many probabilities a side, stretched over its box


class NetworkSpec(BaseModel, frozen=True, extra="forbid"):
    """Everything about a network except its weights."""

    backbone: str = Field(pattern=r"^\w+$")  # an architecture of timm's, and never a place to load from
    attention: str | None = None
    mixing: Mixing | None = None  # the pixel transformer's attention
    head: Head = "linear"
    masks: bool = False
    min_score: float = Field(USUAL_SCORE, ge=0, le=1)  # from which a detection is shown
    preprocess: Preprocess
    labels: tuple[str, ...] | None = None  # None for a model with no head
    task: TaskName | None = None  # None if nothing states what the outputs mean

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.detects and not (self.labels and self.preprocess.resize == self.preprocess.crop):
            raise ValueError("a detector needs labels, and the whole picture")
        if self.masks and self.head != "mask-rcnn":
            raise ValueError("only mask-rcnn has masks")
        if max(self.preprocess.crop) > MAX_SIDE:
            raise ValueError(f"the input may be {MAX_SIDE} pixels a side at most")
        if (self.backbone == PIXEL_MODEL) != bool(self.mixing):
            raise ValueError(f"{PIXEL_MODEL} has a mixing, and no other backbone has")
        if self.mixing and max(self.preprocess.crop) > MAX_PIXEL_SIDE:
            raise ValueError(f"{PIXEL_MODEL} reads {MAX_PIXEL_SIDE} pixels a side at most")
        return self

    @property
    def cascade(self) -> bool:
        return False

    @property
    def outputs(self) -> int | None:
        return len(self.labels) if self.labels else None

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one image's output. Zero stands for a length that only the network knows."""
        return (DETECTIONS, 0) if self.detects else (self.outputs or 0,)

    @property
    def activation(self) -> None:
        """It gives logits."""

    @property
    def detects(self) -> bool:
        return self.head != "linear"
