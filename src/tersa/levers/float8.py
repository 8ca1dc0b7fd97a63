"""FP8 in the linear layers of a ViT's blocks, with float16 between them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tersa.adapt.source import sharing_weights
from tersa.models.devices import as_run
from tersa.models.hooks import watching
from tersa.models.low_precision import float8_layers, has_float8, join_projections
from tersa.search.builder import Builder
from tersa.search.plan import Lever
from tersa.targets.design import Variant

CALIBRATION_IMAGES, CALIBRATION_BATCH = 64, 8


@dataclass(frozen=True)
class Float8(Lever):
    title = precision = "fp8"

    @classmethod
    def obstacle(cls, builder: Builder) -> str | None:
        if not (builder.vit and float8_layers(builder.vit)):
            return "It needs a vision transformer whose widths are multiples of 16."
        return None if has_float8(torch.device(builder.target.device)) else "This GPU has no FP8."

    def apply(self, variant: Variant, builder: Builder) -> Variant:
        return replace(variant.rounded("fp8"), largest_inputs=builder.remembered(Float8, lambda: _largest(builder)))

    def words(self, builder: Builder) -> str:
        return "in fp8"


def _largest(builder: Builder) -> dict[str, float]:
    """The largest input of each layer, by its name. One calibration serves every token schedule."""

    def record(layer: nn.Module, inputs: tuple[Tensor], _: Tensor) -> None:
        largest[names[layer]] = max(largest.get(names[layer], 0), float(inputs[0].abs().max()))

    def measured() -> dict[str, float]:
        with watching(names, record):
            images.outputs(as_run(vit, builder.device), CALIBRATION_BATCH, "Preparing FP8")
        return largest

    vit = join_projections(sharing_weights(builder.variant(builder.exact).module)).to(builder.device)
    names: dict[nn.Module, str] = {layer: name for name, layer in float8_layers(vit).items()}
    images, largest = builder.images[:CALIBRATION_IMAGES], dict[str, float]()
    return builder.work.listed(f"largest inputs of {[*names.values()]} on {images.key}", measured)
