"""The function in which a classifier may end, so that it gives probabilities or their logarithms, and not logits."""

from typing import Literal

import numpy as np

OutputActivation = Literal["softmax", "sigmoid", "log_softmax", "log_sigmoid"]

LEAST_SHARE = 1e-30  # of a softmax, so that its logit is finite
LEAST_CHANCE = 2**-16  # of a sigmoid's yes or no; below it, float32's rounding would decide the logit


def probabilities(outputs: np.ndarray, activation: OutputActivation) -> np.ndarray:
    return np.exp(outputs) if activation.startswith("log") else outputs


def as_logits(outputs: np.ndarray, activation: OutputActivation | None) -> np.ndarray:
    if activation is None or activation == "log_softmax":
        return outputs
    scores = probabilities(outputs, activation)
    if activation == "softmax":
        return np.log(scores.clip(LEAST_SHARE))
    return np.log(scores.clip(LEAST_CHANCE)) - np.log((1 - scores).clip(LEAST_CHANCE))
