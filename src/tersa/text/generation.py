"""How a language model is asked to generate."""

from typing import Any

import torch
from transformers import LogitsProcessorList

from tersa.models.language.base import LanguageModel
from tersa.models.outputs import check_finite

PROMPT_CHUNK = 2048  # for other people's models; ours cut a prompt themselves, and skip most of it


def generation_options(model: Any, inputs: torch.Tensor, new_tokens: int) -> dict[str, Any]:
    """Returns the keywords of `generate` for one prompt."""
    options: dict[str, Any] = {
        "attention_mask": torch.ones_like(inputs),
        "max_new_tokens": new_tokens,
        "num_beams": 1,
        "use_cache": True,
        "logits_processor": LogitsProcessorList([_checked]),
        "return_dict_in_generate": True,
    }
    if isinstance(model, LanguageModel):
        return options | {"cache": model.new_cache(inputs.shape[1] + new_tokens)}
    return options | ({"prefill_chunk_size": PROMPT_CHUNK} if inputs.shape[1] > PROMPT_CHUNK else {})


def _checked(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    check_finite(scores.amax(-1))  # a token that is ruled out has minus infinity
    return scores
