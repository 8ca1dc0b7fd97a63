"""How large a language model's KV cache will be."""

from typing import Any

from tersa.adapt.compress.model import compression_of, head_sizes
from tersa.adapt.vision_language import text_config
from tersa.models.language.base import LanguageModel
from tersa.models.room import check_room


def cache_size(model: Any, tokens: int) -> int:
    """Bytes for one sequence, by formula."""
    config, size = text_config(model.config), model.dtype.itemsize
    if isinstance(model, LanguageModel):
        return tokens * model.numbers_per_token() * size
    if not hasattr(config, "num_attention_heads"):  # a recurrent model's state does not grow
        return 0
    settings, (_, key_heads, width) = compression_of(model), head_sizes(config)
    held = min(tokens, settings.budget) if settings and settings.layers is None else tokens
    return 2 * held * config.num_hidden_layers * key_heads * width * size


def check_cache(model: Any, tokens: int, batch: int = 1) -> None:
    """Refuses a cache that would not fit in memory."""
    check_room(batch * cache_size(model, tokens), model.device, f"The cache for {batch * tokens:,} tokens")
