"""A language model's perplexity and, under a budget, how it compares with the original's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tersa.adapt.source import inference
from tersa.data.text import Texts, read_tokens
from tersa.deploy.devices import find_device, torch_threads
from tersa.deploy.session import default_threads
from tersa.errors import TersaError
from tersa.jobs.runners import Model
from tersa.jobs.text import sources
from tersa.measure.intervals import Estimate
from tersa.measure.perplexity import perplexity, perplexity_ratio, second_halves, token_losses, windows_of

TOKENS_AT_ONCE = 1024


def evaluate_text(
    model: Model,
    data: Path,
    batch: int | None,
    device: str,
    threads: int | None,
    context: int | None = None,
    kv_budget: int | None = None,
    phi: str | None = None,
    max_tokens: int | None = None,
    tokenizer: Any = None,
) -> dict[str, Any]:
    sources.check_trained(model)
    if max_tokens is not None and max_tokens < 2:
        raise TersaError(f"max_tokens must be 2 or more, not {max_tokens}.")
    (split, files), config, target = Texts(data).held_out(), sources.config_of(model), find_device(device)
    context, settings = sources.context_for(config, context), sources.budget_settings(config, kv_budget, phi)
    tokens = read_tokens(files, sources.encoder(sources.tokenizer_for(model, config, tokenizer)), max_tokens)
    windows, batch = windows_of(tokens, context), batch or scoring_batch(context)
    notes = [f"The text has {len(tokens):,} tokens, fewer than one window."] if len(tokens) < context else []
    if len(tokens) == max_tokens:
        notes.append(f"Only its first {max_tokens:,} tokens were read.")
    if settings and len(windows[0]) - 1 <= settings.budget:
        notes.append("Every window fits the budget, so nothing was compressed.")
    with torch_threads(threads or default_threads()), inference(opened := sources.open_language(model, target)):
        sources.check_cache(opened, len(windows[0]), min(batch, len(windows)))
        losses = token_losses(sources.within(opened, settings), windows, batch)
        original = token_losses(opened, windows, batch, "Scoring the original") if settings else None
    about = {"split": split, "tokens": sum(map(len, losses)), "context": context, "windows": len(windows)}
    budget = {"kv_budget": settings.budget, "phi": settings.phi} if settings else {}
    return figures(losses, original) | about | budget | {"notes": notes}


def scoring_batch(context: int) -> int:
    return max(TOKENS_AT_ONCE // context, 1)


def figures(losses: Sequence[np.ndarray], original: Sequence[np.ndarray] | None = None) -> dict[str, Any]:
    """On all tokens, and on the second half of each window, where a budget bites."""
    found = dict[str, Estimate]()
    for suffix, part in ("", list), ("_second_half", second_halves):
        found[f"perplexity{suffix}"] = perplexity(part(losses))
        if original is not None:
            found[f"original_perplexity{suffix}"] = perplexity(part(original))
            found[f"ratio{suffix}"] = perplexity_ratio(part(losses), part(original))
    return {
        key: value
        for name, figure in found.items()
        for key, value in ((name, figure.value), (f"{name}_interval", [figure.low, figure.high]))
    }
