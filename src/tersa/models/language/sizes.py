"""The language models by name."""

from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM

from tersa.errors import TersaError
from tersa.models.attentions import checked_mixing
from tersa.models.language.base import LanguageModel
from tersa.models.language.tlinformer import TLinFormer, TLinFormerConfig
from tersa.models.language.transformer import Transformer, TransformerConfig
from tersa.models.sequence.spec import Mixing

PUBLISHED: dict[str, Any] = {}  # the configs' defaults
TINY = {"vocab_size": 256, "hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 6}
TINY |= {"num_attention_heads": 3, "context": 256}


@dataclass(frozen=True)
class Size:
    description: str
    model: type[LanguageModel]
    sizes: dict[str, Any]


LANGUAGE_MODELS = {  # their names are in `sequence/spec.py` too, for those who must not import transformers
    "tlinformer_41m": Size("TLinFormer as published, for GPT-2's tokens; not pretrained", TLinFormer, PUBLISHED),
    "transformer_41m": Size("A plain transformer of the same parameters", Transformer, PUBLISHED),
    "tlinformer_tiny": Size(
        "TLinFormer of 0.7M parameters, for bytes", TLinFormer, TINY | {"window": 64, "summary": 32}
    ),
    "transformer_tiny": Size("A plain transformer of the same parameters", Transformer, TINY),
}

for _config, _model in (TransformerConfig, Transformer), (TLinFormerConfig, TLinFormer):
    AutoConfig.register(_config.model_type, _config)
    AutoModelForCausalLM.register(_config, _model)


def new_language_model(name: str, **options: Any) -> LanguageModel:
    """The `options` are fields of its config, or of `Mixing`."""
    size, mixing = LANGUAGE_MODELS[name], {key: options.pop(key) for key in Mixing.model_fields if key in options}
    if size.model is TLinFormer and (mixing.keys() - {"attention"} or checked_mixing(mixing) != Mixing()):
        raise TersaError(f"TLinFormer has an attention of its own. To set one, choose {name.replace('tlin', 'trans')}.")
    kind: Any = size.model.config_class
    if unknown := options.keys() - kind.__dataclass_fields__.keys():
        raise TersaError(f"{name} has no option named {min(unknown)!r}.")
    options |= {"mixing": checked_mixing(mixing).model_dump()} if size.model is Transformer else {}
    return size.model(kind(**size.sizes | options))
