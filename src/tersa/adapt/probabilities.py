"""Tells a module that ends in a softmax or a sigmoid from one that gives logits."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tersa.adapt.source import Original
from tersa.models.outputs import LEAST_CHANCE, LEAST_SHARE, OutputActivation

SIGMOIDS = "sigmoid", "sigmoid_", "special_expit", "log_sigmoid"
ROUNDING = 1e-3  # in a sum of probabilities


class _AfterSigmoid(TorchFunctionMode):
    """Follows the tensors that are made from sigmoids alone, as the mean of an ensemble is."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, Tensor] = {}  # each is kept, so that no other tensor gets its id

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = [x for one in (*args, *(kwargs or {}).values()) for x in (one if type(one) in (list, tuple) else [one])]
        inputs = [x for x in given if isinstance(x, Tensor) and x.is_floating_point() and x.ndim]
        if getattr(function, "__name__", "") in SIGMOIDS or (inputs and all(id(x) in self.found for x in inputs)):
            self.found |= {id(x): x for x in (result if type(result) is tuple else [result]) if isinstance(x, Tensor)}
        return result


def final_activation(run: Callable[[], Tensor]) -> tuple[Tensor, OutputActivation | None]:
    """A batch's outputs, and their activation. Small logits can look like a sigmoid's values, so its call decides."""
    with _AfterSigmoid() as watched:
        outputs = run()
    readings: list[tuple[Tensor, OutputActivation, OutputActivation]] = [
        (outputs, "softmax", "sigmoid"),
        (outputs.exp(), "log_softmax", "log_sigmoid"),
    ]
    for scores, shared, separate in readings:
        if scores.min() >= 0 and scores.max() <= 1:
            if outputs.ndim == 2 and outputs.shape[1] > 1 and (scores.sum(1) - 1).abs().max() < ROUNDING:
                return outputs, shared
            if id(outputs) in watched.found:
                return outputs, separate
    return outputs, None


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
