"""Tells probabilities from logits, by the values that a model gives."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from tersa.adapt.importer import probe_pixels
from tersa.adapt.source import Original
from tersa.adapt.usage import Scores
from tersa.errors import TersaError, UnclearScores
from tersa.models.outputs import LEAST_CHANCE, LEAST_SHARE, OutputActivation, check_finite, is_finite

ROUNDING = 1e-3  # of a probability, or of their sum
COARSEST_STEP = 1 / 255  # between the probabilities of a model that gives 8 bits
GAINS = -2, 8, -32, 128  # on the pixels. Logits grow with them, and probabilities only saturate.
SURE_SPREAD = 3  # between the logits of the least and the greatest probability; a constant could be either
AT_ONCE = 4


def find_activation(
    original: Original, pictures: Iterable[np.ndarray], stated: Scores | None
) -> OutputActivation | None:
    """The first value that is no probability ends it. `pictures` are fitted ones, which are read only as needed."""
    if stated == "logits":
        return None
    low, high, axes = np.inf, -np.inf, {1, -1}  # along which they may add up to one
    for outputs in _outputs(original, pictures):
        low, high = min(low, float(outputs.min())), max(high, float(outputs.max()))
        in_logarithms = low < -ROUNDING
        if high > (0 if in_logarithms else 1) + ROUNDING:
            if stated:
                raise TersaError(f"The model gives values from {low:.3g} to {high:.3g}. Leave out --scores {stated}.")
            return None
        axes = {axis for axis in axes if _add_up_to_one(outputs.exp() if in_logarithms else outputs, axis)}
    if axes:
        return "log_softmax" if in_logarithms else "softmax"
    if in_logarithms:  # logits may well all be negative, but do not stop just short of zero
        return "log_sigmoid" if stated or high > -ROUNDING else None
    least, greatest = torch.tensor([low, high]).logit(LEAST_CHANCE).tolist()
    if stated or greatest - least >= SURE_SPREAD:
        return "sigmoid"
    raise UnclearScores(
        f"On every picture, the model's outputs stay between {low:.3g} and {high:.3g}. They could be probabilities, or "
        "small logits. Pass --scores probabilities or --scores logits or, if they are neither, their --task."
    )


def _outputs(original: Original, pictures: Iterable[np.ndarray]) -> Iterator[Tensor]:
    preprocess = original.spec.preprocess
    check_finite(outputs := original(probes := probe_pixels(preprocess)), "The model's own output")
    yield outputs
    probes[1] += 1
    for gain in GAINS:
        with suppress(Exception):  # a model may refuse such pixels, or overflow
            check_finite(outputs := original(gain * probes))
            yield outputs
    remaining = iter(pictures)
    while some := [*islice(remaining, AT_ONCE)]:
        if is_finite(outputs := original(torch.from_numpy(preprocess.normalize(np.stack(some))))):
            yield outputs


def _add_up_to_one(scores: Tensor, axis: int) -> bool:
    classes, step = scores.shape[axis], float(scores.where(scores > 0, 1).min().clamp_max(COARSEST_STEP))
    return classes > 1 and bool((scores.sum(axis) - 1).abs().max() <= ROUNDING + classes * step / 2)


def in_logits(original: Original) -> Original:
    """Undoes the model's final activation, as `as_logits` does."""

    def forward(module: nn.Module, pixels: Tensor) -> Tensor:
        outputs = original.forward(module, pixels)
        scores = outputs.exp() if activation == "log_sigmoid" else outputs
        if activation == "softmax":
            return scores.clamp_min(LEAST_SHARE).log()
        return scores.clamp_min(LEAST_CHANCE).log() - (1 - scores).clamp_min(LEAST_CHANCE).log()

    activation, plain = original.spec.activation, original.stated(activation=None)
    return plain if activation in (None, "log_softmax") else replace(plain, forward=forward)
