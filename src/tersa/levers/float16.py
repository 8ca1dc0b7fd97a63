"""Half precision. The target converts the model, as it knows which parts need float32's range."""

from dataclasses import dataclass

from tersa.search.builder import Builder
from tersa.search.plan import Lever
from tersa.targets.design import Variant


@dataclass(frozen=True)
class Float16(Lever):
    title = precision = "fp16"

    @classmethod
    def obstacle(cls, builder: Builder) -> str | None:
        return None if builder.ships_whole else "Only its draft can be served."

    def apply(self, variant: Variant, builder: Builder) -> Variant:
        return variant.rounded("fp16")

    def words(self, builder: Builder) -> str:
        return "in fp16"
