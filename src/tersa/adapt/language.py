"""Language models and tokenizers from the hub or a folder. No pickle is loaded and no remote code is run."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors import safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tersa.adapt.compress.model import SETTINGS, SITES, compress
from tersa.adapt.compress.site import COMPRESSION_VERSION, Compression
from tersa.adapt.hub import download, from_pretrained, quietly, refuse_checkpoints, without_hub_code
from tersa.adapt.source import loading
from tersa.adapt.towers import REDUCTION, REDUCTION_VERSION, TowerReduction, reduce_tower
from tersa.adapt.vision_language import reads_pictures
from tersa.errors import TersaError
from tersa.models.checked import checked
from tersa.models.room import check_room

BYTES = "bytes"
TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt"
READ_THE_POOLER = "SequenceClassification", "MultipleChoice", "NextSentencePrediction", "PreTraining"
CURE = "Check the name and your connection. Weights must be saved as safetensors, and need no code of their own."


def fetch_config(name: str) -> Any:
    """Loads a model's config."""
    refuse_checkpoints(name)
    with loading(name, CURE):
        return from_pretrained(AutoConfig, name, trust_remote_code=False)


def writes_text(config: Any) -> bool:
    """BERT has a causal class too, but its weights were not trained for it."""
    if reads_pictures(config):
        return True
    kinds = config.architectures or []
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    return causal and (
        not kinds or any(kind.endswith(("CausalLM", "LMHeadModel", "TLinFormer", "Transformer")) for kind in kinds)
    )


@without_hub_code()
def fetch_pretrained(name: str) -> Any:
    """Loads a model in float32, as the class that saved it, and compresses it again if it was compressed."""
    config = fetch_config(name)
    settings, reduction = (vars(config).pop(key, None) for key in (SETTINGS, REDUCTION))
    with loading(name, CURE):
        for saved, newest in (settings, COMPRESSION_VERSION), (reduction, REDUCTION_VERSION):
            if saved and saved["format_version"] > newest:
                raise TersaError(f"{name} was made by a newer Tersa. Upgrade Tersa.")
        writer = AutoModelForImageTextToText if reads_pictures(config) else AutoModelForCausalLM
        kind: Any = writer if writes_text(config) else getattr(transformers, config.architectures[0])
        if kind is writer:
            with torch.device("meta"):
                size = 4 * kind.from_config(config, trust_remote_code=False).num_parameters()
            check_room(size, torch.device("cpu"), f"In float32, {name}", "Choose a smaller model.")
        options = {"use_safetensors": True, "dtype": torch.float32, "trust_remote_code": False}
        with quietly():  # it would list the weights of Φ and the decoder as unexpected
            model, found = from_pretrained(kind, name, config=config, output_loading_info=True, **options)
        pools = type(model).__name__.endswith(READ_THE_POOLER)
        if missing := sorted(key for key in found["missing_keys"] if pools or "pooler" not in key):
            raise TersaError(
                f"{name} has no weights for {missing[0]} and {len(missing) - 1} more. Save the whole model."
            )
        # Files often lack a pooler that their task does not use. Its random weights would give random outputs.
        for owner in {key.partition("pooler")[0].rstrip(".") for key in found["missing_keys"]}:
            model.get_submodule(owner).pooler = None
        if reduction:
            model = reduce_tower(model, checked(TowerReduction, reduction))
        if settings:
            model = compress(model, checked(Compression, settings))
            folder = Path(name) if Path(name).is_dir() else download(name, "config.json").parent
            model.get_submodule(SITES).load_state_dict(_site_weights(folder))
    return model.eval()


def _site_weights(folder: Path) -> dict[str, torch.Tensor]:
    weights = dict[str, torch.Tensor]()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            weights |= {key.partition(f"{SITES}.")[2]: file.get_tensor(key) for key in file.keys() if SITES in key}  # noqa: SIM118
    return weights


def fetch_tokenizer(name: str) -> Any:
    """Loads a tokenizer, or makes the one for bytes."""
    if name == BYTES:
        return _byte_tokenizer()
    with loading(f"the tokenizer {name}", CURE):
        return from_pretrained(AutoTokenizer, name, trust_remote_code=False)


def fetch_processor(name: str) -> Any:
    """Loads the processor of a vision-language model."""
    if not name or (Path(name).is_dir() and not any(Path(name).glob("*processor_config.json"))):
        raise TersaError(f"{name or 'The model'} has no processor. Save its AutoProcessor into the model's folder.")
    with loading(f"the processor of {name}", CURE):
        return from_pretrained(AutoProcessor, name, trust_remote_code=False)


def has_tokenizer(name: str) -> bool:
    """Whether a model comes with a tokenizer. From a folder with none, the library would make one of no words."""
    return bool(name) and (not Path(name).is_dir() or any(Path(name, file).exists() for file in TOKENIZER_FILES))


def _byte_tokenizer() -> PreTrainedTokenizerFast:
    """Byte-level BPE with no merges, in which a token's id is its byte."""
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, clean_up_tokenization_spaces=False)
