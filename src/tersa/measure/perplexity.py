"""A language model's loss on each token, and perplexity with its interval."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from tersa.adapt.compress.model import as_written, compression_of
from tersa.adapt.vision_language import text_config
from tersa.measure.intervals import Estimate, mean_estimate
from tersa.models.outputs import check_finite
from tersa.models.room import check_room
from tersa.progress import track

LOGITS_AT_ONCE = 2**26
FEWEST_GROUPS, MOST_GROUPS = 8, 200


def windows_of(tokens: np.ndarray, context: int) -> list[np.ndarray]:
    """Cuts the tokens into windows. The last may be shorter, but has a token to predict."""
    return [tokens[start : start + context] for start in range(0, len(tokens) - 1, context)]


@torch.no_grad()
def token_losses(model: Any, windows: Sequence[np.ndarray], batch: int, title: str = "Scoring") -> list[np.ndarray]:
    """For each window, the loss in nats on every token but the first."""
    whole = sum(len(window) == len(windows[0]) for window in windows)
    batches = [windows[start : min(start + batch, whole)] for start in range(0, whole, batch)]
    losses = list[np.ndarray]()
    for rows in track(batches + [[window] for window in windows[whole:]], title):
        ids, cache, parts = torch.from_numpy(np.stack(rows)).to(model.device, torch.long), None, []
        cuts = _cuts(model, len(ids), ids.shape[1] - 1, len(windows[0]))
        for inputs, targets in zip(ids[:, :-1].tensor_split(cuts, 1), ids[:, 1:].tensor_split(cuts, 1), strict=True):
            output = model(inputs, cache=cache, use_cache=bool(cuts), **as_written(model))
            own = F.cross_entropy(output.logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
            check_finite(own)
            parts.append(own.view_as(targets))
            cache = output.cache
        losses.extend(torch.cat(parts, 1).cpu().numpy())
    return losses


def _cuts(model: Any, batch: int, length: int, context: int) -> list[int]:
    """Where one call of the model ends and the next begins."""
    logits, settings = batch * text_config(model.config).vocab_size, compression_of(model)
    if settings is None or settings.prefill == "streaming":
        step = max(LOGITS_AT_ONCE // logits, 64)
        return list(range(step, length, step))
    # Any one call attends exactly. After the prompt, a block at a time gives what a token at a time would.
    prompt = max(context // 2, settings.budget)
    check_room(8 * logits * min(prompt, length), model.device, "A prompt's logits", "Choose a shorter --context.")
    return list(range(prompt, length, settings.layout.block))


def group_means(losses: Sequence[np.ndarray]) -> np.ndarray:
    """Neighbouring tokens are alike, so the samples are long runs of them. The result's mean is that over tokens."""
    every = np.concatenate(losses).astype(float)
    groups = np.array_split(every, min(max(len(losses), FEWEST_GROUPS), MOST_GROUPS, len(every)))
    return np.array([group.sum() for group in groups]) * len(groups) / len(every)


def perplexity(losses: Sequence[np.ndarray]) -> Estimate:
    """Estimates the perplexity from each window's losses."""
    return mean_estimate(group_means(losses)).exp()


def perplexity_ratio(losses: Sequence[np.ndarray], original: Sequence[np.ndarray]) -> Estimate:
    """Estimates the perplexity as a share of the original's, paired by token."""
    return perplexity([own - other for own, other in zip(losses, original, strict=True)])


def second_halves(losses: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The tokens that had half of a window or more before them."""
    return [own[len(losses[0]) // 2 :] for own in losses if len(own) > len(losses[0]) // 2]
