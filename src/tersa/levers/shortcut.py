"""The last block computes only the tokens that the head reads."""

from dataclasses import dataclass

from tersa.search.builder import Builder
from tersa.search.plan import Lever
from tersa.targets.design import Variant


@dataclass(frozen=True)
class Shortcut(Lever):
    title, lossless = "Last-block shortcut", True

    @classmethod
    def obstacle(cls, builder: Builder) -> str | None:
        if builder.vit is None or builder.vit.spec.fitted:
            return why_blocks_are_fixed(builder)
        read = builder.vit.spec.architecture.tokens_read
        return None if read else "The output depends on every token of the last block."

    def apply(self, variant: Variant, builder: Builder) -> Variant:
        vit = variant.module
        return variant.with_vit(vit.reduced(vit.spec.reduction.model_copy(update={"shortcut": True})))


def why_blocks_are_fixed(builder: Builder) -> str:
    """For a model that is no ViT, or one that was trained with its reduction."""
    if builder.vit is None:
        return "It needs a vision transformer that Tersa can import."
    return "The model keeps what it was trained with."
