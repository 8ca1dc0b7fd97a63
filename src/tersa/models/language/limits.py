"""How many tokens a model reads."""

from transformers import PreTrainedConfig

from tersa.errors import TersaError


def length_limit(config: PreTrainedConfig) -> int:
    """Returns the most tokens that the model reads."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**22


def check_length(config: PreTrainedConfig, tokens: int, cure: str = "Use a shorter text.") -> None:
    """Refuses more tokens than the model reads."""
    if tokens > (limit := length_limit(config)):
        raise TersaError(f"That is {tokens:,} tokens, and this model reads {limit:,} at most. {cure}")
