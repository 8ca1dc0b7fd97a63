"""Half precision. The target converts the model, as it knows which operators need float32's range."""

from dataclasses import dataclass

from tersa.search.builder import Builder
from tersa.search.plan import Lever
from tersa.search.scorer import Aim, Found, Scorer
from tersa.targets.design import Variant


@dataclass(frozen=True)
class Float16(Lever):
    title = precision = "fp16"

    @classmethod
    def search(cls, scorer: Scorer, found: Found, aim: Aim) -> Found:
        """It has one form, which every search starts with."""
        return found

    def apply(self, variant: Variant, builder: Builder) -> Variant:
        return variant.rounded("fp16")

    def words(self, builder: Builder) -> str:
        return "in fp16"
