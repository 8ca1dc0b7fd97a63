"""`tersa.compress_attention`."""

import os
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from tersa.adapt.compress.model import check_family, compress, usual_prefill
from tersa.adapt.compress.site import Compression
from tersa.adapt.hub import without_prefix
from tersa.adapt.language import fetch_config, fetch_pretrained
from tersa.models.checked import checked


def compress_attention(
    model: nn.Module | str | os.PathLike[str],
    budget: int,
    *,
    prefill: str | None = None,
    layers: Iterable[int | str] | None = None,
    phi: str = "clusters",
    decoder: str | None = None,
    decoder_steps: int = 2,
    learned: bool = False,
    seed: int = 0,
) -> Any:
    """A copy of a transformers model whose cache holds at most `budget` keys. It shares the original's weights.

    A language model reads each prompt whole, with the turns before it, so its question chooses the keys to keep.
    With `prefill="streaming"` it compresses as it reads, which forgets facts. `layers` are numbers, from 0, or patterns
    for the names of attention modules.
    """
    chosen = [layers] if isinstance(layers, int | str) else layers
    options = {"budget": budget, "layers": chosen and tuple(chosen), "phi": phi, "decoder": decoder or "none"}
    options |= {"decoder_steps": decoder_steps, "learned": learned, "seed": seed}
    settings = checked(Compression, options | ({"prefill": prefill} if prefill else {}))
    if isinstance(model, str | os.PathLike):
        name = without_prefix(os.fspath(model))
        check_family(fetch_config(name), settings)  # before a download
        model = fetch_pretrained(name)
    if not prefill and isinstance(model, PreTrainedModel):
        settings = settings.model_copy(update={"prefill": usual_prefill(model.config)})
    return compress(model, settings)
