"""`tersa.compress_attention`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import timm
from torch import nn
from transformers import PreTrainedModel

from tersa.adapt.compress.model import check_family, compress, usual_prefill
from tersa.adapt.compress.site import Compression
from tersa.adapt.compress.timm_vit import compress_timm
from tersa.adapt.fetch import fetch_model
from tersa.adapt.from_timm import VITS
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
    """A copy of a transformers model or a timm ViT, on the same weights, that attends to at most `budget` keys.

    A language model reads each prompt whole, with the turns before it, so its question chooses the keys to keep.
    With `prefill="streaming"` it compresses as it reads, which forgets facts. `layers` are numbers, from 0, or patterns
    for the names of attention modules.
    """
    chosen = [layers] if isinstance(layers, int | str) else layers
    options = {"budget": budget, "layers": chosen and tuple(chosen), "phi": phi, "decoder": decoder or "none"}
    options |= {"decoder_steps": decoder_steps, "learned": learned, "seed": seed}
    settings = checked(Compression, options | ({"prefill": prefill} if prefill else {}))
    if isinstance(model, str | os.PathLike):
        model = _fetched(without_prefix(os.fspath(model)), settings)
    if isinstance(model, VITS):
        return compress_timm(model, settings)
    if not prefill and isinstance(model, PreTrainedModel):
        settings = settings.model_copy(update={"prefill": usual_prefill(model.config)})
    return compress(model, settings)


def _fetched(name: str, settings: Compression) -> nn.Module:
    if timm.is_model(name.removeprefix("timm/")) and not Path(name).exists():
        return fetch_model(name).eval()
    check_family(fetch_config(name), settings)  # before a download
    return fetch_pretrained(name)
