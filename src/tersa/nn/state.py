"""What layers remember between calls, and how a padded batch is taken apart."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from tersa.errors import TersaError


class State:
    """Its attributes are numbers, tensors with a row per sequence, other states, or lists or dicts of those."""

    def select(self, rows: list[int]) -> Self:
        chosen = copy.copy(self)
        vars(chosen).update({name: _selected(part, rows) for name, part in vars(self).items()})
        return chosen


def _selected(part: Any, rows: list[int]) -> Any:
    if isinstance(part, list):
        return [_selected(item, rows) for item in part]
    if isinstance(part, dict):
        return {name: _selected(item, rows) for name, item in part.items()}
    return part[rows] if isinstance(part, Tensor) else part.select(rows) if isinstance(part, State) else part


def held_bytes(part: Any) -> int:
    """Counts the bytes of the tensors in a state, filled or not."""
    if isinstance(part, State):
        return held_bytes(vars(part))
    if isinstance(part, list | dict):
        return sum(map(held_bytes, part if isinstance(part, list) else part.values()))
    return part.nbytes if isinstance(part, Tensor) else 0


class KeyValues(State):
    """Keys and values, (B, heads, N, width), in buffers with room for `reserve` tokens. Past that they grow."""

    def __init__(self, reserve: int = 0) -> None:
        self.reserve, self.length = reserve, 0
        self.buffers: list[Tensor] = []

    def held(self) -> tuple[Tensor, Tensor]:
        keys, values = self._usable()
        return keys.narrow(2, 0, self.length), values.narrow(2, 0, self.length)

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        old_keys, old_values = self._usable() or [keys[:, :, :0], values[:, :, :0]]
        self.buffers = keys_now, values_now = [self._extended(old_keys, keys), self._extended(old_values, values)]
        self.length += keys.shape[2]
        return keys_now.narrow(2, 0, self.length), values_now.narrow(2, 0, self.length)

    def rewind(self, length: int = 0) -> None:
        self.length = min(self.length, length)

    def _usable(self) -> list[Tensor]:
        """Outside inference mode, what was made in it can be neither changed nor differentiated through."""
        if not (torch.compiler.is_compiling() or torch.is_inference_mode_enabled()):
            self.buffers = [buffer.clone() if buffer.is_inference() else buffer for buffer in self.buffers]
        return self.buffers

    def _extended(self, buffer: Tensor, new: Tensor) -> Tensor:
        count = new.shape[2]
        if torch.is_grad_enabled():  # the backward pass needs each earlier state as it was
            return torch.cat([buffer[:, :, : self.length], new], 2)
        if (end := self.length + count) > buffer.shape[2]:
            kept, room = buffer[:, :, : self.length], self.reserve if end <= self.reserve else end + end // 4
            buffer = new.new_empty(*new.shape[:2], room, new.shape[3])
            buffer[:, :, : self.length] = kept
        buffer.narrow(2, self.length, count).copy_(new)
        return buffer


Kept = TypeVar("Kept", bound=State)
Index = list[int] | Tensor | slice


class Groups(Generic[Kept]):
    """A state for each group of rows that are padded alike.

    Windows and blocks are counted in real tokens, so rows of different lengths reach their ends at different steps.
    Each group runs alone, with its padding taken out.
    """

    def __init__(self, new_state: Callable[[], Kept]) -> None:
        self.new_state = new_state
        self.members: list[tuple[list[int], Kept]] = []
        self.batch = self.seen = 0  # padding included

    def __iter__(self) -> Iterator[tuple[Index, Kept]]:
        return ((rows if len(self.members) > 1 else slice(None), state) for rows, state in self.members)

    def split(self, mask: Tensor | None, batch: int, length: int) -> list[tuple[Index, Index, Kept]]:
        """The rows, the real columns and the state of each group, for `length` more tokens. Padding is false."""
        if not self.members:
            self.members, self.batch = [(list(range(batch)), self.new_state())], batch
        if batch != self.batch:
            raise TersaError(f"This cache holds {self.batch} sequences, not {batch}. Start a new one.")
        self.seen += length
        if mask is None or mask.all():
            return [(rows, slice(None), state) for rows, state in self]
        members = []
        for rows, state in self.members:
            alike = defaultdict[tuple[bool, ...], list[int]](list)
            for place, pattern in enumerate(mask[rows].tolist()):
                alike[tuple(pattern)].append(place)
            for places in alike.values():
                members.append(([rows[place] for place in places], state.select(places) if len(alike) > 1 else state))
        self.members = members
        return [(rows, mask[rows[0]].nonzero()[:, 0], state) for rows, state in members if mask[rows[0]].any()]

    def run(self, work: Callable[..., Tensor], inputs: Sequence[Tensor], mask: Tensor | None, blank: Tensor) -> Tensor:
        """Calls `work(state, *inputs)` on the real tokens of (B, N, ...). That answers for all of them, or the last.

        `blank` has the result's shape, which covers the last tokens, and the values that padding gets.
        """
        batch, length = inputs[0].shape[:2]
        result, offset = blank, length - blank.shape[1]
        for rows, columns, state in self.split(mask, batch, length):
            answers = work(state, *(x[rows][:, columns] for x in inputs))
            if isinstance(rows, slice):
                return answers
            places = torch.arange(length, device=blank.device)[columns][-answers.shape[1] :] - offset
            where = torch.tensor(rows, device=blank.device)[:, None], places[places >= 0]
            result = result.to(answers.dtype).index_put(where, answers[:, places >= 0])
        return result

    def select(self, rows: list[int]) -> None:
        """Keeps these rows, in this order, as beam search asks."""
        members = []
        for own, state in self.members:
            if places := [place for place, row in enumerate(rows) if row in own]:
                members.append((places, state.select([own.index(rows[place]) for place in places])))
        self.members, self.batch = members, len(rows)
