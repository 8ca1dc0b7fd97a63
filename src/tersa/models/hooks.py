"""Looks inside a model while it runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


@contextmanager
def watching(layers: Iterable[nn.Module], record: Callable[[nn.Module, Any, Any], None]) -> Iterator[None]:
    """After each call of one of these layers, gives `record` the layer, its inputs and its output."""
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(record))
        yield
