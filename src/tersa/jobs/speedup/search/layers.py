"""The search for a traced model: which of its layers run in int8."""

import operator
from itertools import accumulate

import numpy as np

from tersa.jobs.speedup.backends.base import Plan
from tersa.jobs.speedup.backends.traced import TracedBackend
from tersa.jobs.speedup.search.scorer import FASTER, Aim, Found, Scorer
from tersa.progress import showing_progress, track

MOST_GROUPS, HARM_IMAGES = 32, 16  # the layers' harm is measured in groups of neighbours, on a few images


def search_layers(scorer: Scorer, aim: Aim) -> Found:
    """Tries float32, int8 and, if that does harm, int8 in only the least harmful layers."""
    backend = scorer.backend
    assert isinstance(backend, TracedBackend)
    exact = scorer.trial(backend.exact)
    # Between float layers, an int8 convolution must convert its maps both ways, which can cost more than it saves.
    linear = frozenset(index for index, layer in enumerate(backend.layers) if not layer.is_conv)
    every = frozenset(range(len(backend.layers)))
    if not (choices := [Plan("int8", layers=chosen) for chosen in dict.fromkeys([linear, every]) if chosen]):
        return Found([exact])
    rounded = scorer.trial(min(choices, key=scorer.plan_time))
    if rounded.time > FASTER * exact.time or rounded.spent <= aim.spent / 10:
        return Found([exact, rounded], rounded)
    sampled = scorer.sampled_plans(_by_harm(scorer, backend, rounded.plan), aim)
    return Found([exact, rounded, *map(scorer.trial, sampled)], rounded)


def _by_harm(scorer: Scorer, backend: TracedBackend, whole: Plan) -> list[Plan]:
    """From mild to severe. Each adds the layers with the least harm for their work."""

    def price(group: frozenset[int]) -> float:
        with showing_progress(False):
            harm = scorer.distortion(scorer.outputs(Plan("int8", layers=group), scorer.images[:HARM_IMAGES]))
        return harm / sum(backend.traced.macs(backend.layers[index].node) for index in group)

    parts = np.array_split(sorted(whole.layers), min(len(whole.layers), MOST_GROUPS))
    groups = [frozenset(part.tolist()) for part in parts]
    prices = {group: price(group) for group in track(groups, "Measuring what int8 costs in each layer")}
    return [Plan("int8", layers=chosen) for chosen in accumulate(sorted(groups, key=prices.__getitem__), operator.or_)]
