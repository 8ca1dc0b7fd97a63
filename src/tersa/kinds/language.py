"""A language model, ours or transformers', with its tokenizer."""

import os
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from tersa.adapt.compress.model import SETTINGS, check_family, usual_prefill
from tersa.adapt.compress.site import Compression
from tersa.adapt.language import (
    BYTES,
    fetch_config,
    fetch_pretrained,
    fetch_processor,
    fetch_tokenizer,
    has_tokenizer,
    writes_text,
)
from tersa.adapt.vision_language import reads_pictures, text_config
from tersa.deploy.language import load_transformers
from tersa.errors import TersaError
from tersa.kinds import resolve
from tersa.kinds.base import Given, Kind, Model
from tersa.models.checked import checked
from tersa.models.language.base import LanguageConfig
from tersa.models.language.limits import check_length, length_limit
from tersa.models.language.sizes import LANGUAGE_MODELS, new_language_model

USUAL_TOKENIZERS = {256: BYTES, 50257: "openai-community/gpt2"}  # by the size of the vocabulary
LEGACY_HUB_NAMES = "gpt2", "distilgpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"  # with no owner, like timm's names
USUAL_CONTEXT = 1024
VISION_LANGUAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def resolve_language(model: Model) -> "Language":
    """Resolves a model that must write text."""
    return causal(resolve(model, default="language"))


def causal(kind: Kind) -> "Language":
    """Returns the kind if it is a causal language model, and refuses any other."""
    generates = kind.given.named or hasattr(kind.given.model, "generate")
    if isinstance(kind, Language) and generates and kind.config and (kind.untrained or writes_text(kind.config)):
        return kind
    raise kind.cannot_serve("a causal language model")


class Language(Kind):
    takes = "text"

    def __init__(self, given: Given) -> None:
        super().__init__(given)
        self.untrained = given.hub_name in LANGUAGE_MODELS
        self.tokenizer = cache(self._tokenizer)

    @classmethod
    def claims(cls, given: Given) -> bool:
        if not given.named:
            reads_ids = getattr(given.model, "main_input_name", None) == "input_ids"
            return reads_ids and hasattr(text_config(getattr(given.model, "config", None)), "vocab_size")
        if given.saved:
            return given.manifest is None
        return (
            given.hub_name in (*LANGUAGE_MODELS, *LEGACY_HUB_NAMES)
            or reads_pictures(given.config)
            or ("vocab_size" in given.config and "patch_size" not in given.config)
        )

    @property
    def gives(self) -> Literal["text"]:
        return "text"

    @cached_property
    def config(self) -> Any:
        if self.untrained:
            size = LANGUAGE_MODELS[self.given.hub_name]
            return size.model.config_class(**size.sizes)
        model = self.given.model
        return fetch_config(os.fspath(model)) if self.given.named else getattr(model, "config", None)

    def on(self, device: torch.device) -> Any:
        """One of our names gives random weights. A live module stays where it is."""
        return self._loaded.to(device) if self.given.named else self.given.model

    @cached_property
    def _loaded(self) -> Any:
        name = self.given.hub_name
        if not self.untrained:
            return fetch_pretrained(name) if name else load_transformers(Path(self.given.model))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return new_language_model(name).eval()

    def check_trained(self) -> None:
        if self.untrained:
            raise TersaError(
                f"{self.name} has no pretrained weights. Train it with `tersa train`, and pass that folder."
            )

    def compression(self, budget: int | None, phi: str | None, prefill: str | None, **more: Any) -> Compression | None:
        """What --kv-budget, --phi and --prefill ask for."""
        if budget is None:
            if phi is not None or prefill is not None:
                option = "prefill" if phi is None else "phi"
                raise TersaError(f"{option} says how a budget is kept. Give --kv-budget too, or leave it out.")
            return None
        if isinstance(self.config, LanguageConfig):
            raise TersaError(
                "kv_budget is for pretrained models. To bound one of ours, train it with --attention csat."
            )
        if hasattr(self.config, SETTINGS):
            raise TersaError("This model has a budget already. Leave --kv-budget out, or start from the original.")
        options = {"budget": budget, "phi": phi or "clusters", "prefill": prefill or usual_prefill(self.config)}
        settings = checked(Compression, options | more)
        check_family(self.config, settings)
        return settings

    def context(self, chosen: int | None) -> int:
        config = self.config
        usual = config.context if isinstance(config, LanguageConfig) else min(length_limit(config), USUAL_CONTEXT)
        if chosen is not None and chosen < 2:
            raise TersaError(f"context must be 2 tokens or more, not {chosen}.")
        check_length(config, chosen or usual, "Choose a shorter --context.")
        return chosen or usual

    def processor(self) -> Any:
        """Loads the processor of a model that also reads pictures."""
        if not reads_pictures(self.config):
            raise TersaError(f"{self.name} reads no pictures. Choose one that does, such as {VISION_LANGUAGE_MODEL}.")
        return fetch_processor(self._origin)

    def picture_size(self, side: int) -> dict[str, int]:
        """States a size as its processor takes it. Qwen2-VL's counts a picture's pixels."""
        sizes = {name: size for name, size in dict(self.processor().image_processor.size).items() if size}
        if "longest_edge" not in sizes:
            raise TersaError(f"{self.name} takes pictures of one size only. Leave image_size out.")
        return {name: min(size, side ** len(sizes)) for name, size in sizes.items()}

    @property
    def _origin(self) -> str:
        return os.fspath(self.given.model) if self.given.named else getattr(self.given.model, "name_or_path", "")

    def _tokenizer(self, chosen: Any = None) -> Any:
        """That one, else the model's own, else the one that our sizes were made for."""
        model, own, vocabulary = self.given.model, self._origin, text_config(self.config).vocab_size
        if chosen is None:
            chosen = getattr(model, "tokenizer", None)
        if chosen is None:
            chosen = own if not self.untrained and has_tokenizer(own) else USUAL_TOKENIZERS.get(vocabulary)
        if chosen is None:
            raise TersaError(f"{self.name} has no tokenizer. Name one with --tokenizer, or save one beside it.")
        tokenizer = fetch_tokenizer(os.fspath(chosen)) if isinstance(chosen, str | os.PathLike) else chosen
        if len(tokenizer) > vocabulary and not self.untrained:
            raise TersaError(f"The tokenizer has {len(tokenizer):,} tokens, and the model {vocabulary:,}. Use its own.")
        return tokenizer
