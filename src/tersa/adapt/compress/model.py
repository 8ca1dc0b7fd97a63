"""From a transformers model to its compressed copy."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers import DynamicCache, PreTrainedModel

from tersa.adapt.compress.interface import NAME, Hook
from tersa.adapt.compress.rereading import AS_WRITTEN, Rereading, Turns
from tersa.adapt.compress.site import CompressedSite, Compression, Site
from tersa.adapt.compress.stand_ins import STAND_INS, stand_in
from tersa.adapt.source import sharing_weights
from tersa.adapt.vision_language import FAMILIES as VISION_LANGUAGE_FAMILIES
from tersa.adapt.vision_language import reads_pictures, text_config
from tersa.errors import TersaError

SETTINGS, SITES = "tersa_compression", "tersa_sites"  # in the config, and among the modules
# Others may cap logits, add sinks or bias by position, which rows of many tokens cannot follow.
DECODER_FAMILIES = {"GPT-2": ["gpt2"], "Llama, Mistral, Qwen2, Qwen3": ["llama", "mistral", "qwen2", "qwen3"]}
DECODER_FAMILIES |= VISION_LANGUAGE_FAMILIES
SPATIAL = "qwen2_vl_text"  # a decoder that comes only inside Qwen2-VL
FAMILIES = DECODER_FAMILIES | {
    "BERT, RoBERTa, DistilBERT": ["bert", "roberta", "xlm-roberta", "distilbert"],
    "ViT, DeiT, MAE, I-JEPA": ["vit", "deit", "vit_mae", "ijepa"],
    "DINOv2, DINOv3": ["dinov2", "dinov2_with_registers", "dinov3_vit"],
    "CLIP's vision tower": ["clip_vision_model"],
    "TrOCR": ["trocr", "vision-encoder-decoder"],
    "BLIP": ["blip", "blip_text_model", "blip_vision_model"],
}


def compress(model: nn.Module, settings: Compression) -> PreTrainedModel:
    """The copy shares the original's weights, and leaves the original as it was."""
    _check(model)
    check_family(model.config, settings)
    attentions = _own_attentions(model)
    chosen = chosen_layers([name for name, *_ in attentions], settings.layers)
    sites = [
        CompressedSite(settings, *head_sizes(config), number) if name in chosen else Site()
        for number, (name, _, config) in enumerate(attentions)
    ]
    copied = with_sites(model, iter(sites).__next__)
    setattr(copied.config, SETTINGS, settings.model_dump(mode="json"))
    if settings.prefill == "exact":
        _reread_in_later_turns(copied)
    return copied


def usual_prefill(config: Any) -> str:
    """The mode that keeps facts, for a model that reads a prompt."""
    is_decoder = any(config.model_type in types for types in DECODER_FAMILIES.values())
    return "exact" if is_decoder and not getattr(config, "add_cross_attention", False) else "streaming"


def _reread_in_later_turns(model: Any) -> None:
    decoder = model.get_decoder() if reads_pictures(model.config) else model.base_model
    decoder.forward = Rereading(decoder, spatial=decoder.config.model_type == SPATIAL)
    if hasattr(model, "generate"):
        model.generate = Turns(model)


def with_sites(model: nn.Module, new_site: Callable[[], Site]) -> PreTrainedModel:
    """A copy in which each attention, in order, is computed by a site."""
    _check(model)
    copied: Any = sharing_weights(model, frozen=False)
    sites = nn.ModuleList()
    for name, module, config in _own_attentions(copied):
        weight = next(module.parameters())
        site = new_site().to(weight.device, weight.dtype)
        sites.append(site)
        if type(module).__name__ in STAND_INS:
            module = stand_in(module, config.num_attention_heads)
            copied.set_submodule(name, module)
        module.register_forward_pre_hook(Hook(module, site), with_kwargs=True)
        config._attn_implementation = NAME  # `set_attn_implementation` would pass over the models with stand-ins
    copied.add_module(SITES, sites.train(copied.training))
    return copied


def compression_of(model: Any) -> Compression | None:
    """Returns the settings that a model was compressed with, if it was."""
    saved = getattr(model.config, SETTINGS, None)
    return Compression(**saved) if saved else None


def as_written(model: Any) -> dict[str, bool]:
    """The keyword by which several tokens go on from a model's cache, and do not count as a new prompt."""
    return {AS_WRITTEN: True} if getattr(compression_of(model), "prefill", None) == "exact" else {}


def head_sizes(config: Any) -> tuple[int, int, int]:
    """The heads of queries, those of keys, and the width of one."""
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, width


def check_family(config: Any, settings: Compression | None = None) -> None:
    """Refuses a model whose attention cannot be compressed, or not with these settings."""
    own = text_config(config)
    if getattr(own, "sliding_window", None) and any(sliding := DynamicCache(config=own).is_sliding):
        raise TersaError(
            f"In this model, {sum(sliding)} of {len(sliding)} layers attend within a sliding window. Compressed rows "
            "mix old tokens with new ones, so they cannot keep to a window. Use the model as it is."
        )
    if own.model_type != SPATIAL and not any(own.model_type in types for types in FAMILIES.values()):
        raise TersaError(
            f"Attention cannot be compressed in a {own.model_type} model. Supported: {', '.join(FAMILIES)}."
        )
    if settings and settings.prefill == "exact" and usual_prefill(config) != "exact":
        raise TersaError(
            f"An exact prefill is for a language model's prompt, and a {config.model_type} model has none. "
            "Leave prefill out."
        )


def _check(model: nn.Module) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TersaError(f"compress_attention takes a transformers model or a timm ViT, not a {type(model).__name__}.")
    if hasattr(model, SITES):
        raise TersaError("This model's attention is compressed already. Start from the original.")
    for part in [model] if reads_pictures(model.config) else model.modules():
        if isinstance(part, PreTrainedModel):
            check_family(part.config)


def _own_attentions(model: Any) -> list[tuple[str, nn.Module, Any]]:
    """A vision tower has no cache, so it stays as it is."""
    own = set((model.get_decoder() if reads_pictures(model.config) else model).modules())
    return [attention for attention in _attentions(model) if attention[1] in own]


def _attentions(module: nn.Module, prefix: str = "", config: Any = None) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each with the config of the model nearest around it."""
    config = module.config if isinstance(module, PreTrainedModel) else config
    for name, child in module.named_children():
        if type(child).__name__ in STAND_INS or (
            type(child).__name__.endswith("Attention") and hasattr(child, "is_causal")
        ):
            yield prefix + name, child, config
        else:
            yield from _attentions(child, f"{prefix}{name}.", config)


def chosen_layers(names: list[str], layers: tuple[int | str, ...] | None) -> set[str]:
    """A number means that layer of every stack, and text is a pattern for the modules' names."""
    chosen = set[str]()
    for layer in ["*"] if layers is None else layers:
        pattern = f"*.{layer}.*" if isinstance(layer, int) else layer
        if not (matched := {name for name in names if fnmatchcase(name, pattern)}):
            raise TersaError(f"The model has no attention at {layer!r}. Its own run from {names[0]} to {names[-1]}.")
        chosen |= matched
    return chosen
