"""Our states, as layers of a transformers cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer
from transformers.cache_utils import CacheLayerMixin

from tersa.errors import TersaError
from tersa.models.language.transcript import Transcript
from tersa.nn.state import Groups, KeyValues, State, held_bytes

STATIC_CACHE = (
    "A static cache reserves a key for every token, and this model keeps a cache of its own. "
    "Leave cache_implementation unset, in the call and in the generation config, and pass no StaticCache."
)


class StateLayer(CacheLayerMixin):
    """Attention fills the states itself, as it needs the queries and the padding, which `update` is not told."""

    supports_early_init = False

    def __init__(self, new_state: Callable[[], State]) -> None:
        self.groups, self.is_initialized = Groups(new_state), True
        self.transcript = Transcript()  # only the first layer's is filled, and only after an exact prefill

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The states do that on their first use."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self._held(0)

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self._held(1)

    def _held(self, which: int) -> Tensor | None:
        """Those of the group that holds the most."""
        filled = [state for _, state in self.groups if isinstance(state, KeyValues) and state.length]
        return max(filled, key=lambda state: state.length).held()[which] if filled else None

    def get_seq_length(self) -> int:
        return self.groups.seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.groups.seen + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.groups, self.transcript = Groups(self.groups.new_state), Transcript()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select(torch.arange(self.groups.batch)[indices.cpu()].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select([row for row in range(self.groups.batch) for _ in range(repeats)])

    def _select(self, rows: list[int]) -> None:
        self.groups.select(rows)
        self.transcript = self.transcript.select(rows)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise TersaError("This cache cannot take tokens back, as assisted generation needs. Generate without it.")


def state_layer(cache: Cache, index: int, new_state: Callable[[], State]) -> StateLayer:
    """The library makes its own cache where none is given, so ours moves into that while it is still empty."""
    cache.layers.extend(DynamicLayer() for _ in range(len(cache.layers), index + 1))
    layer = cache.layers[index]
    if not isinstance(layer, StateLayer):
        if getattr(layer, "is_compileable", False):
            raise TersaError(STATIC_CACHE)
        if type(layer) is not DynamicLayer or layer.get_seq_length():
            raise TersaError(
                "This model keeps a cache of its own. Pass none, an empty DynamicCache, or one that it filled."
            )
        layer = cache.layers[index] = StateLayer(new_state)
    return layer


def cache_bytes(cache: Cache) -> int:
    """Counts the bytes that a cache holds, be it ours or the library's."""
    layers: list[Any] = cache.layers
    return sum(
        held_bytes(
            [layer.transcript, *(state for _, state in layer.groups)]
            if isinstance(layer, StateLayer)
            else [layer.keys, layer.values]
        )
        for layer in layers
    )
