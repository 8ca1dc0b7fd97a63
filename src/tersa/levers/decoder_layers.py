"""Fewer layers in the decoder of a DETR."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from tersa.adapt.detectors.detr import decoder_layers, with_decoder_layers
from tersa.graph.checks import CHECKED_BATCH
from tersa.graph.from_original import original_graph
from tersa.search.builder import Builder
from tersa.search.plan import Lever, with_lever
from tersa.search.scorer import FASTER, Aim, Found, Scorer
from tersa.targets.design import Variant

SHARES = 2 / 3, 1 / 2  # of the layers


@dataclass(frozen=True)
class DecoderLayers(Lever):
    title = "Fewer decoder layers"

    count: int

    @classmethod
    def concerns(cls, builder: Builder) -> bool:
        return decoder_layers(builder.original.module) > 1

    @classmethod
    def options(cls, builder: Builder) -> Iterator[Self]:
        whole = decoder_layers(builder.original.module)
        yield from map(cls, dict.fromkeys(max(int(share * whole), 1) for share in SHARES))

    @classmethod
    def search(cls, scorer: Scorer, found: Found, aim: Aim) -> Found:
        """The decoder's share of the time grows as the rest gets faster, so it starts from the fastest plan."""
        start = [trial for trial in found.pareto_front if aim.allows(trial) or trial is found.trials[0]][-1]
        trials = []
        for option in cls.options(scorer.builder):
            trials.append(scorer.trial(with_lever(start.plan, option)))
            if not aim.allows(trials[-1]) or trials[-1].time > FASTER * start.time:
                break
        return found.adding(trials)

    def apply(self, variant: Variant, builder: Builder) -> Variant:
        def shortened() -> Variant:
            original, pixels = with_decoder_layers(variant.module, self.count), builder.images.batch(CHECKED_BATCH)
            return Variant(original, lambda: original_graph(original, pixels, builder.threads), variant.precision)

        return builder.remembered((self, variant), shortened)

    def words(self, builder: Builder) -> str:
        return f"with {self.count} of its {decoder_layers(builder.original.module)} decoder layers"

    def facts(self, builder: Builder) -> dict[str, Any]:
        return {"decoder_layers": self.count}
