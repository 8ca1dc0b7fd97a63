"""What a model has been given so far, kept beside a compressed cache so that it can be read again."""

from collections.abc import Callable

import torch
from torch import Tensor

from tersa.errors import TersaError
from tersa.nn.state import State

Inputs = dict[str, Tensor]  # by the model's names for them; each is (batch, tokens, ...)


class Transcript(State):
    def __init__(self) -> None:
        self.parts: list[Inputs] = []

    def add(self, inputs: Inputs) -> None:
        """Parts join as the digits of a binary counter do, so that no token costs a copy of all the others."""
        self.parts.append({name: x.detach().clone() for name, x in inputs.items()})
        while len(self.parts) > 1 and _joins(*self.parts[-2:]):
            self.parts[-2:] = [_joined(self.parts[-2:])]

    def followed_by(self, inputs: Inputs, embed: Callable[[Tensor], Tensor]) -> Inputs:
        """All of it, and then these."""
        parts = [*self.parts, inputs]
        if any("inputs_embeds" in part for part in parts):
            parts = [_embedded(part, embed) for part in parts]
        if any(part.keys() != parts[0].keys() for part in parts):
            raise TersaError("Give token_type_ids in every call on this cache, or in none.")
        return _joined(parts)


def _embedded(part: Inputs, embed: Callable[[Tensor], Tensor]) -> Inputs:
    others = {name: x for name, x in part.items() if name != "input_ids"}
    return others | {"inputs_embeds": embed(part["input_ids"])} if "input_ids" in part else part


def _joins(earlier: Inputs, later: Inputs) -> bool:
    return earlier.keys() == later.keys() and earlier["attention_mask"].shape[1] <= later["attention_mask"].shape[1]


def _joined(parts: list[Inputs]) -> Inputs:
    return {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}
