"""Int8, in all of a model's layers or only in those where it does the least harm."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, Self

import numpy as np
from onnx_ir import Graph

from tersa.graph.calibration import Calibration, calibrate
from tersa.graph.int8 import quantized
from tersa.graph.layers import layers, weighted_nodes
from tersa.graph.linear_int8 import Inputs
from tersa.graph.nodes import static_shape
from tersa.progress import showing_progress, track
from tersa.search.builder import Builder, digest
from tersa.search.plan import Lever, Plan, lever_in, with_lever
from tersa.search.scorer import Aim, Found, Scorer
from tersa.targets.design import Variant

CALIBRATION_IMAGES = 24
MOST_GROUPS, HARM_IMAGES = 16, 16  # the layers' harm is measured in groups of like neighbours, on a few images
# Of the budget. Where all of the layers spend less, no choice among them is tried. In a cascade, noise costs time too.
SLIGHT, SLIGHT_IN_A_CASCADE = 0.5, 0.2
INPUTS_IN_WORDS = {"by image": "", "by token": " with a scale per token", "twice": " with 16-bit inputs"}


@dataclass(frozen=True)
class Int8(Lever):
    title = precision = "int8"

    layers: tuple[int, ...] | None = None  # by their numbers, which outlast a new trace as names do not; None for all
    inputs: Inputs = "by image"

    @classmethod
    def obstacle(cls, builder: Builder) -> str | None:
        return None if layers(builder.root.graph) else "The model has no layers that it would speed up."

    @classmethod
    def options(cls, builder: Builder) -> Iterator[Self]:
        """Between float layers, an int8 convolution converts its maps both ways, which can cost more than it saves."""
        every = layers(builder.root.graph)
        if 0 < len(linear := tuple(number for number, layer in enumerate(every) if not layer.is_conv)) < len(every):
            yield cls(linear)
        yield cls()

    @classmethod
    def search(cls, scorer: Scorer, found: Found, aim: Aim) -> Found:
        """Where int8 pays, it tries finer inputs and then, if the harm is not slight, only some of the layers."""
        if not (finest := scorer.paying):
            return found
        builder, lever = scorer.builder, lever_in(finest.plan, cls) or cls()
        dynamic = [one for one in calibration_of(builder.root, builder).linears.values() if not len(one.static)]
        slight, mildest = SLIGHT_IN_A_CASCADE if aim.close_calls else SLIGHT, next(cls.options(builder))
        if dynamic and aim.close_calls:  # so few images are close calls that its time hardly counts
            found = found.adding([scorer.trial(with_lever(finest.plan, replace(mildest, inputs="twice")))])
        if finest.spent > slight and lever != mildest:
            found = found.adding([scorer.trial(with_lever(finest.plan, mildest))])
        if any(len(layer.floor) for layer in dynamic) and not aim.brief:
            lever = replace(lever, inputs="by token")
            found = found.adding([finest := scorer.trial(with_lever(finest.plan, lever))])
        if finest.spent <= slight:
            return found
        partial_plans = _by_harm(scorer, finest.plan, lever)[:-1]
        return found.adding(map(scorer.trial, scorer.sampled_plans(partial_plans, replace(aim, brief=True))))

    def apply(self, variant: Variant, builder: Builder) -> Variant:
        def rewrite(graph: Graph) -> Graph:
            calibration = calibration_of(variant.root, builder)
            names = [layer.name for layer in layers(variant.root.graph)]
            chosen = [name for number, name in enumerate(names) if self.layers is None or number in self.layers]
            return quantized(graph, calibration, chosen, self.inputs)

        return variant.rounded("int8", rewrite)

    def words(self, builder: Builder) -> str:
        some = "with {int8_layers} of its {layers} layers " if self.layers is not None else ""
        return some.format(**self.facts(builder)) + "in int8" + INPUTS_IN_WORDS[self.inputs]

    def float_layers(self, builder: Builder) -> list[str]:
        every = layers(builder.root.graph)
        chosen = {every[number].node for number in self.layers or range(len(every))}
        return [name for node, name in weighted_nodes(builder.root.graph).items() if node not in chosen]

    @classmethod
    def facts_without(cls, builder: Builder) -> dict[str, Any]:
        return {"int8_layers": 0, "layers": len(layers(builder.root.graph))}

    def facts(self, builder: Builder) -> dict[str, Any]:
        facts = self.facts_without(builder)
        return facts | {"int8_layers": facts["layers"] if self.layers is None else len(self.layers)}


def calibration_of(variant: Variant, builder: Builder) -> Calibration:
    """One calibration serves every plan that has these layers."""

    def kept() -> Calibration:
        every = layers(variant.graph)
        places = [(layer.name, static_shape(layer.input)) for layer in every]
        weights = digest(layer.weight.sum(0).copy() for layer in every)
        return Calibration.of(
            builder.work.once(f"int8 layers of {places} {weights} on {images.key}, {static}", measured)
        )

    def measured() -> dict[str, np.ndarray]:
        return calibrate(variant.graph, partial(images.batches, 1, "Preparing int8"), builder.threads, static).arrays()

    images, static = builder.images[:CALIBRATION_IMAGES], builder.target.static_int8
    return builder.remembered((Int8, variant), kept)


def _by_harm(scorer: Scorer, whole: Plan, lever: Int8) -> list[Plan]:
    """From mild to severe. Each adds the layers with the least harm for their work."""

    def plan(chosen: tuple[int, ...]) -> Plan:
        return with_lever(whole, replace(lever, layers=tuple(sorted(chosen))))

    def price(group: tuple[int, ...]) -> float:
        with showing_progress(False):
            harm = scorer.distortion(scorer.outputs(plan(group), scorer.images[:HARM_IMAGES]))
        return harm / sum(macs[number] for number in group)

    root = scorer.builder.root
    macs = [calibration_of(root, scorer.builder).macs[layer.name] for layer in layers(root.graph)]
    numbers = sorted(lever.layers or range(len(macs)), key=[layer.is_conv for layer in layers(root.graph)].__getitem__)
    groups = [tuple(part.tolist()) for part in np.array_split(numbers, min(len(numbers), MOST_GROUPS))]
    prices = {group: price(group) for group in track(groups, "Measuring what int8 costs in each layer")}
    return list(map(plan, accumulate(sorted(groups, key=prices.__getitem__), operator.add)))
