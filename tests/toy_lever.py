"""A whole lever in one file: the model runs only its first blocks."""

from dataclasses import dataclass

from tersa.models.vit import ViT
from tersa.search.plan import Lever


@dataclass(frozen=True)
class FewerBlocks(Lever):
    title = "Fewer blocks"

    depth: int

    @classmethod
    def obstacle(cls, builder):
        return None if builder.vit else "It needs a vision transformer."

    @classmethod
    def options(cls, builder):
        return map(cls, reversed(range(1, builder.vit.spec.architecture.depth)))

    def apply(self, variant, builder):
        spec = variant.module.spec
        spec = spec.model_copy(update={"architecture": spec.architecture.model_copy(update={"depth": self.depth})})
        weights = variant.module.state_dict()
        return variant.with_vit(ViT.from_weights(spec, {name: weights[name] for name in ViT(spec).state_dict()}))

    def words(self, builder):
        return f"with {self.depth} blocks"
