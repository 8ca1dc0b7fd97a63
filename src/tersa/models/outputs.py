"""What a model's outputs can mean, the activation that they may end in, and the check that they are numbers."""

import math
from typing import Any, Literal

import numpy as np

from tersa.errors import TersaError

OutputActivation = Literal["softmax", "sigmoid", "log_softmax", "log_sigmoid"]
SOFTMAXES = "softmax", "log_softmax"

LEAST_SHARE = 1e-30  # of a softmax, so that its logit is finite
LEAST_CHANCE = 2**-16  # of a sigmoid's yes or no; below it, float32's rounding would decide the logit
TaskName = Literal["classify", "multilabel", "regression", "embedding", "features", "segment", "detect"]


def probabilities(outputs: np.ndarray, activation: OutputActivation) -> np.ndarray:
    """Turns the outputs of this activation into probabilities."""
    return np.exp(outputs) if activation.startswith("log") else outputs


def softmax(logits: np.ndarray) -> np.ndarray:
    """For one image. A server has no SciPy."""
    shares = np.exp(logits - logits.max())
    return shares / shares.sum()


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """It does not overflow."""
    return np.exp(-np.logaddexp(0, -logits))


def as_logits(outputs: np.ndarray, activation: OutputActivation | None) -> np.ndarray:
    """Undoes the activation, if there is one."""
    if activation is None or activation == "log_softmax":
        return outputs
    scores = probabilities(outputs, activation)
    if activation == "softmax":
        return np.log(scores.clip(LEAST_SHARE))
    return np.log(scores.clip(LEAST_CHANCE)) - np.log((1 - scores).clip(LEAST_CHANCE))


def is_finite(outputs: Any) -> bool:
    """Whether an array, or a tensor on any device, has no NaN or infinity."""
    return bool((abs(outputs) < math.inf).all())


def check_finite(outputs: Any, whose: str = "The model's output") -> None:
    """Refuses outputs with a NaN or an infinity."""
    if not is_finite(outputs):
        raise TersaError(
            f"{whose} is not finite (NaN or infinity). Its weights are damaged, or they overflow: check the training "
            "that made them, or take an earlier checkpoint."
        )
