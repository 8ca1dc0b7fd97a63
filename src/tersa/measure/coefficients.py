"""What the sparse decoders of a model give while it runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
from torch import Tensor, nn

from tersa.nn.csat.decoders import Decoder


@contextmanager
def recorded_coefficients(model: nn.Module) -> Iterator[dict[int, np.ndarray]]:
    """By decoder, counted from 1: (heads, tokens, atoms), for the first sequence."""
    found = dict[int, np.ndarray]()

    def keep(number: int, _: nn.Module, __: object, output: tuple[Tensor, Tensor]) -> None:
        new = output[1][0].detach().float().cpu().numpy()
        found[number] = np.concatenate([found[number], new], 1) if number in found else new

    with ExitStack() as stack:
        for number, decoder in enumerate((part for part in model.modules() if isinstance(part, Decoder)), 1):
            stack.enter_context(decoder.register_forward_hook(partial(keep, number)))
        yield found
