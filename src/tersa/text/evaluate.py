"""A language model's perplexity, or the facts that it finds. Under a budget, the original's too."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tersa.adapt.compress.model import compress, compression_of
from tersa.adapt.source import inference
from tersa.data.text import Texts, encoder, read_tokens
from tersa.errors import TersaError
from tersa.kinds import Kind
from tersa.kinds.language import causal
from tersa.measure.cache import check_cache
from tersa.measure.intervals import with_interval
from tersa.measure.perplexity import perplexity, perplexity_ratio, second_halves, token_losses, windows_of
from tersa.models.devices import find_device, torch_threads
from tersa.options import check_seed, refuse_options
from tersa.text.facts import USUAL_PROMPTS, fact_figures, fact_prompts, found_facts

TOKENS_AT_ONCE = 1024
STREAMING_FORGETS = "A streaming cache is compressed before the question is read. To keep facts, use --prefill exact."


def evaluate_text(
    kind: Kind,
    data: Path,
    batch: int | None,
    device: str,
    threads: int | None,
    context: int | None,
    kv_budget: int | None,
    phi: str | None,
    prefill: str | None,
    facts: bool | None,
    seed: int | None,
    max_tokens: int | None,
    tokenizer: Any,
) -> dict[str, Any]:
    """Scores a language model on the held-out text."""
    model = causal(kind)
    model.check_trained()
    if max_tokens is not None and max_tokens < 2:
        raise TersaError(f"max_tokens must be 2 or more, not {max_tokens}.")
    if facts:
        refuse_options("--facts asks one prompt at a time", batch=batch)
        check_seed(seed or 0)
    else:
        refuse_options("it chooses the facts that --facts plants", seed=seed)
    (split, files), target = Texts(data).held_out(), find_device(device)
    context, settings = model.context(context), model.compression(kv_budget, phi, prefill)
    tokenizer, max_tokens = model.tokenizer(tokenizer), max_tokens or (USUAL_PROMPTS * context if facts else None)
    tokens = read_tokens(files, encoder(tokenizer), max_tokens)
    notes = [f"The text has {len(tokens):,} tokens, fewer than one window."] if len(tokens) < context else []
    if len(tokens) == max_tokens:
        notes.append(f"Only its first {max_tokens:,} tokens were read.")
    if settings and min(len(tokens), context) - 1 <= settings.budget:
        notes.append("Every window fits the budget, so nothing was compressed.")
    with torch_threads(threads), inference(opened := model.on(target)):
        scored, original = (compress(opened, settings), opened) if settings else (opened, None)
        if facts:
            found = _facts(scored, original, tokens, context, tokenizer, seed or 0, notes)
        else:
            found = _perplexities(scored, original, tokens, context, batch or scoring_batch(context), notes)
    budget = {"kv_budget": settings.budget, "phi": settings.phi, "prefill": settings.prefill} if settings else {}
    return found | {"split": split, "context": context} | budget | {"notes": notes}


def _perplexities(
    model: Any, original: Any, tokens: np.ndarray, context: int, batch: int, notes: list[str]
) -> dict[str, Any]:
    windows = windows_of(tokens, context)
    check_cache(original or model, len(windows[0]), min(batch, len(windows)))
    if settings := compression_of(model):
        if settings.prefill == "exact":
            notes.append("The first half of each window was its prompt, so only the second halves show the budget.")
        notes.append("Perplexity hardly shows a forgotten fact. To test for that, pass --facts.")
    losses = token_losses(model, windows, batch)
    found = figures(losses, original and token_losses(original, windows, batch, "Scoring the original"))
    return found | {"tokens": sum(map(len, losses)), "windows": len(windows)}


def _facts(
    model: Any, original: Any, tokens: np.ndarray, context: int, tokenizer: Any, seed: int, notes: list[str]
) -> dict[str, Any]:
    prompts = fact_prompts(tokens, tokenizer, context, seed)
    check_cache(original or model, context)
    found = found_facts(model, tokenizer, prompts)
    before = original and found_facts(original, tokenizer, prompts, "Asking the original")
    if original and before.mean() < 0.5:
        notes.append("The original misses most facts itself, so this says little about the budget.")
    if original and found.sum() < before.sum() and getattr(compression_of(model), "prefill", None) == "streaming":
        notes.append(STREAMING_FORGETS)
    return fact_figures(prompts, found, before) | {"seed": seed}


def scoring_batch(context: int) -> int:
    """Returns how many windows are scored at once."""
    return max(TOKENS_AT_ONCE // context, 1)


def figures(losses: Sequence[np.ndarray], original: Sequence[np.ndarray] | None = None) -> dict[str, Any]:
    """Returns the perplexity of all tokens, and of the second half of each window, where a budget shows."""
    found = dict[str, Any]()
    for suffix, part in ("", list), ("_second_half", second_halves):
        found |= with_interval(f"perplexity{suffix}", perplexity(part(losses)))
        if original is not None:
            found |= with_interval(f"original_perplexity{suffix}", perplexity(part(original)))
            found |= with_interval(f"ratio{suffix}", perplexity_ratio(part(losses), part(original)))
    return found
