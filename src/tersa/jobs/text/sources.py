"""Any language model that a user may name, and its tokenizer."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tersa.adapt.compress.model import SETTINGS, check_family, compress, head_sizes
from tersa.adapt.compress.site import Compression
from tersa.adapt.language import BYTES, fetch_config, fetch_pretrained, fetch_tokenizer, has_tokenizer, writes_text
from tersa.data.text import Encode
from tersa.deploy.folder import holds_text_model, is_saved
from tersa.deploy.language import load_transformers
from tersa.errors import TersaError
from tersa.jobs.runners import Model
from tersa.jobs.sources import public_name
from tersa.models.checked import checked
from tersa.models.language.base import LanguageConfig, LanguageModel
from tersa.models.language.limits import check_length, length_limit
from tersa.models.language.sizes import LANGUAGE_MODELS, new_language_model
from tersa.models.room import check_room

GPT2_TOKENIZER = "openai-community/gpt2"
USUAL_CONTEXT = 1024


def is_untrained(model: Model) -> bool:
    return isinstance(model, str) and model in LANGUAGE_MODELS and not Path(model).is_dir()


def config_of(model: Model) -> Any:
    """Before any weights are downloaded. A model that writes no text is refused."""
    refusal = TersaError(
        f"{public_name(model)} is not a causal language model. Choose one, such as distilbert/distilgpt2."
    )
    if is_untrained(model):
        size = LANGUAGE_MODELS[str(model)]
        return size.model.config_class(**size.sizes)
    if isinstance(model, nn.Module):
        config = getattr(model, "config", None)
        if not (hasattr(model, "generate") and config is not None and writes_text(config)):
            raise refusal
        return config
    if (is_saved(Path(model)) and not holds_text_model(Path(model))) or not writes_text(
        config := fetch_config(os.fspath(model))
    ):
        raise refusal
    return config


def open_language(model: Model, device: torch.device) -> Any:
    """One of our names gives random weights. A module stays where it is."""
    config_of(model)
    if isinstance(model, nn.Module):
        return model
    if is_untrained(model):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return new_language_model(str(model)).eval().to(device)
    return (load_transformers(Path(model)) if Path(model).is_dir() else fetch_pretrained(os.fspath(model))).to(device)


def check_trained(model: Model) -> None:
    if is_untrained(model):
        raise TersaError(f"{model} has no pretrained weights. Train it with `tersa train`, and pass that folder.")


def budget_settings(config: Any, budget: int | None, phi: str | None, **more: Any) -> Compression | None:
    """What --kv-budget and --phi ask for."""
    if budget is None:
        if phi is not None:
            raise TersaError("phi says how a budget is kept. Give --kv-budget too, or leave it out.")
        return None
    if isinstance(config, LanguageConfig):
        raise TersaError("kv_budget is for pretrained models. To bound one of ours, train it with --attention csat.")
    if hasattr(config, SETTINGS):
        raise TersaError("This model has a budget already. Leave --kv-budget out, or start from the original.")
    check_family(config)
    return checked(Compression, {"budget": budget, "phi": phi or "clusters"} | more)


def within(model: Any, settings: Compression | None) -> Any:
    return compress(model, settings) if settings else model


def tokenizer_for(model: Model, config: Any, chosen: Any = None) -> Any:
    """That one, else the model's own, else the one that our sizes were made for."""
    own = getattr(model, "name_or_path", "") if isinstance(model, nn.Module) else os.fspath(model)
    if (chosen := getattr(model, "tokenizer", None) if chosen is None else chosen) is None:
        usual = {256: BYTES, 50257: GPT2_TOKENIZER}.get(config.vocab_size)
        if (chosen := own if has_tokenizer(own) and not is_untrained(model) else usual) is None:
            raise TersaError(
                f"{public_name(model)} has no tokenizer. Name one with --tokenizer, or save one beside it."
            )
    tokenizer = fetch_tokenizer(os.fspath(chosen)) if isinstance(chosen, str | os.PathLike) else chosen
    if len(tokenizer) > config.vocab_size and not is_untrained(model):
        raise TersaError(
            f"The tokenizer has {len(tokenizer):,} tokens, and the model {config.vocab_size:,}. Use its own."
        )
    return tokenizer


def encoder(tokenizer: Any) -> Encode:
    """Text that spells a special token stays text."""
    return lambda pieces: (
        tokenizer(pieces, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
    )


def context_for(config: Any, chosen: int | None) -> int:
    usual = config.context if isinstance(config, LanguageConfig) else min(length_limit(config), USUAL_CONTEXT)
    if chosen is not None and chosen < 2:
        raise TersaError(f"context must be 2 tokens or more, not {chosen}.")
    check_length(config, chosen or usual, "Choose a shorter --context.")
    return chosen or usual


def cache_size(model: Any, tokens: int) -> int:
    """Bytes for one sequence, by formula."""
    config, size = model.config, model.dtype.itemsize
    if isinstance(model, LanguageModel):
        return tokens * model.numbers_per_token() * size
    if not hasattr(config, "num_attention_heads"):  # a recurrent model's state does not grow
        return 0
    settings, (_, key_heads, width) = getattr(config, SETTINGS, None), head_sizes(config)
    held = min(tokens, settings["budget"]) if settings and settings["layers"] is None else tokens
    return 2 * held * config.num_hidden_layers * key_heads * width * size


def check_cache(model: Any, tokens: int, batch: int = 1) -> None:
    check_room(batch * cache_size(model, tokens), model.device, f"The cache for {batch * tokens:,} tokens")


def reserved(model: Any, tokens: int) -> Any:
    """A preallocated cache, or None where the model makes its own."""
    return model.new_cache(tokens) if isinstance(model, LanguageModel) else None
