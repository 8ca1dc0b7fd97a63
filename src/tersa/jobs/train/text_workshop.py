"""From a language model's name, a text and a recipe to the trainer that fits them."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from tersa.data.text import Corpus, Texts, read_corpus
from tersa.jobs.runners import Model
from tersa.jobs.text import sources
from tersa.jobs.train.cluster import Cluster
from tersa.jobs.train.fit import FITTED_TOKENS, FitTrainer
from tersa.jobs.train.language import Pupil, TextTrainer
from tersa.jobs.train.recipe import Recipe


class TextWorkshop:
    """Keeps the last two texts and models."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._text: Callable[..., tuple[Any, Corpus]] = lru_cache(2)(self._read)
        self._base: Callable[..., Any] = lru_cache(2)(sources.open_language)

    def trainer(self, model: Model, data: Path, recipe: Recipe) -> TextTrainer:
        fits, config = recipe.kv_budget is not None, sources.config_of(model)
        reason = "it is not for a fit to --kv-budget" if fits else "it is not for language models"
        recipe.refuse_all_but((FitTrainer if fits else TextTrainer).options, reason)
        context, decoding = sources.context_for(config, recipe.context), recipe.given(["decoder", "decoder_steps"])
        settings = fits and sources.budget_settings(
            config, recipe.kv_budget, recipe.phi, **{"learned": True, "decoder": "lista"} | decoding
        )
        limit = recipe.max_tokens or (max(FITTED_TOKENS, 16 * context) if fits else None)
        tokenizer, corpus = self._text(model, data, recipe.tokenizer, context, limit)
        base = model if sources.is_untrained(model) else self._base(model, torch.device("cpu"))
        shape = recipe.model_copy(update=dict.fromkeys(["phi", *decoding])) if fits else recipe
        pupil = Pupil(base, shape, len(tokenizer), context)
        if settings:
            return FitTrainer(pupil, corpus, tokenizer, recipe, self.cluster, settings)
        return TextTrainer(pupil, corpus, tokenizer, recipe, self.cluster)

    def _read(self, model: Model, data: Path, name: str | None, context: int, limit: int | None) -> tuple[Any, Corpus]:
        texts, tokenizer = Texts(data), sources.tokenizer_for(model, sources.config_of(model), name)
        return tokenizer, read_corpus(texts, sources.encoder(tokenizer), context, limit)
