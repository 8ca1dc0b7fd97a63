"""How a sequence model's attention is set, as plain data. Nothing here needs torch."""

from typing import Literal

from pydantic import BaseModel, Field

PhiName = Literal["gaussian", "rademacher", "hadamard", "segments", "clusters", "latest"]
DecoderName = Literal["lista", "ista", "none"]

MAX_MEASUREMENTS, MAX_DECODER_STEPS = 65_536, 1000
PIXEL_MODEL, MAX_PIXEL_SIDE = "pixel_transformer", 128
LANGUAGE_NAMES = "tlinformer_41m", "transformer_41m", "tlinformer_tiny", "transformer_tiny"


class Mixing(BaseModel, frozen=True, extra="forbid"):
    attention: str = "full"  # as `models.attentions.saved_name` gives it
    measurements: int = Field(64, ge=1, le=MAX_MEASUREMENTS)  # CSAT's and Linformer's rows, or Performer's features
    phi: PhiName = "gaussian"
    decoder: DecoderName = "lista"
    decoder_steps: int = Field(2, ge=1, le=MAX_DECODER_STEPS)
