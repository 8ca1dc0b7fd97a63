"""A language model's perplexity and, under a budget, how it compares with the original's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tersa.adapt.compress.model import compress
from tersa.adapt.source import inference
from tersa.data.text import Texts, encoder, read_tokens
from tersa.deploy.devices import find_device, torch_threads
from tersa.errors import TersaError
from tersa.jobs.kinds import Kind
from tersa.jobs.text.cache import check_cache
from tersa.measure.intervals import with_interval
from tersa.measure.perplexity import perplexity, perplexity_ratio, second_halves, token_losses, windows_of

TOKENS_AT_ONCE = 1024


def evaluate_text(
    kind: Kind,
    data: Path,
    batch: int | None,
    device: str,
    threads: int | None,
    context: int | None,
    kv_budget: int | None,
    phi: str | None,
    max_tokens: int | None,
    tokenizer: Any,
) -> dict[str, Any]:
    (model := kind.language()).check_trained()
    if max_tokens is not None and max_tokens < 2:
        raise TersaError(f"max_tokens must be 2 or more, not {max_tokens}.")
    (split, files), target = Texts(data).held_out(), find_device(device)
    context, settings = model.context(context), model.compression(kv_budget, phi)
    tokens = read_tokens(files, encoder(model.tokenizer(tokenizer)), max_tokens)
    windows, batch = windows_of(tokens, context), batch or scoring_batch(context)
    notes = [f"The text has {len(tokens):,} tokens, fewer than one window."] if len(tokens) < context else []
    if len(tokens) == max_tokens:
        notes.append(f"Only its first {max_tokens:,} tokens were read.")
    if settings and len(windows[0]) - 1 <= settings.budget:
        notes.append("Every window fits the budget, so nothing was compressed.")
    with torch_threads(threads), inference(opened := model.on(target)):
        check_cache(opened, len(windows[0]), min(batch, len(windows)))
        losses = token_losses(compress(opened, settings) if settings else opened, windows, batch)
        original = token_losses(opened, windows, batch, "Scoring the original") if settings else None
    about = {"split": split, "tokens": sum(map(len, losses)), "context": context, "windows": len(windows)}
    budget = {"kv_budget": settings.budget, "phi": settings.phi} if settings else {}
    return figures(losses, original) | about | budget | {"notes": notes}


def scoring_batch(context: int) -> int:
    return max(TOKENS_AT_ONCE // context, 1)


def figures(losses: Sequence[np.ndarray], original: Sequence[np.ndarray] | None = None) -> dict[str, Any]:
    """On all tokens, and on the second half of each window, where a budget bites."""
    found = dict[str, Any]()
    for suffix, part in ("", list), ("_second_half", second_halves):
        found |= with_interval(f"perplexity{suffix}", perplexity(part(losses)))
        if original is not None:
            found |= with_interval(f"original_perplexity{suffix}", perplexity(part(original)))
            found |= with_interval(f"ratio{suffix}", perplexity_ratio(part(losses), part(original)))
    return found
