"""The sparse coefficients that a language model gives a text."""

from pathlib import Path

import torch

from tersa.adapt.compress.model import as_written, compression_of
from tersa.adapt.source import inference
from tersa.data.text import encoder, read_tokens
from tersa.errors import TersaError
from tersa.kinds.base import Kind
from tersa.kinds.language import causal
from tersa.measure.saliency import recorded_coefficients
from tersa.report.explain import Panel, coefficient_panels

MOST_TOKENS = 4096


def text_panels(kind: Kind, file: Path) -> dict[str, Panel]:
    """Draws the coefficients of the file's first window."""
    model = causal(kind)
    model.check_trained()
    tokens = read_tokens([file], encoder(model.tokenizer()), min(model.context(None), MOST_TOKENS))
    opened = model.on(torch.device("cpu"))
    with inference(opened), recorded_coefficients(opened) as found:
        ids, cache = torch.tensor(tokens[None], dtype=torch.long, device=opened.device), None
        settings, options = compression_of(opened), as_written(opened)
        if options and settings and len(tokens) > settings.budget:  # its decoder runs only after a prompt
            prompt, ids = ids.tensor_split([max(len(tokens) // 2, settings.budget)], 1)
            cache = opened(prompt, use_cache=True).cache
        opened(ids, cache=cache, use_cache=bool(options), **options)
    if not found:
        raise TersaError(
            "No sparse decoder ran, so there is nothing to draw. That needs a model trained with --attention csat, "
            "or one fitted with --kv-budget and a text longer than its budget."
        )
    return coefficient_panels(found)
