"""The plain vision transformers of transformers, and the vision towers of its image-text models."""

import math
from typing import Any

import torch
from torch import Tensor

from tersa.adapt import mapping
from tersa.adapt.from_transformers import call, features, labels_of, vision_config
from tersa.adapt.processors import own_preprocessing, pair
from tersa.adapt.source import PROBLEM_TYPES, Source, Weights, sharing_weights, unsupported
from tersa.adapt.usage import Usage
from tersa.errors import TersaError
from tersa.models.positions import resampled_places
from tersa.models.spec import Activation, Architecture, PositionTable, Spec

# What each class does after its blocks, where that is not "normalise, then read the class token".
CLASSES: dict[str, dict[str, Any]] = {
    "ViTModel": {},
    "ViTForImageClassification": {},
    "DeiTModel": {},
    "DeiTForImageClassification": {},
    "DeiTForImageClassificationWithTeacher": {"pooling": "two_tokens"},
    "BeitModel": {},
    "BeitForImageClassification": {},
    "ViTMAEModel": {},
    "IJepaModel": {"pooling": "mean"},
    "IJepaForImageClassification": {"pooling": "mean"},
    "Dinov2Model": {},
    "Dinov2ForImageClassification": {"pooling": "class_and_mean"},
    "Dinov2WithRegistersModel": {},
    "Dinov2WithRegistersForImageClassification": {"pooling": "class_and_mean"},
    "DINOv3ViTModel": {},
    "CLIPModel": {},
    "CLIPVisionModel": {},
    "CLIPVisionModelWithProjection": {},
    "CLIPForImageClassification": {"pooling": "mean", "final_norm": "none"},
    "SiglipModel": {"pooling": "attention"},
    "SiglipVisionModel": {"pooling": "attention"},
    "SiglipForImageClassification": {"pooling": "mean"},
    "Siglip2Model": {"pooling": "attention"},
    "Siglip2VisionModel": {"pooling": "attention"},
    "Siglip2ForImageClassification": {"pooling": "mean"},
    "Aimv2Model": {"pooling": "attention", "pool_mlp": False},
    "Aimv2VisionModel": {"pooling": "attention", "pool_mlp": False},
}
TOWERS = "clip", "siglip", "siglip2", "aimv2"
FAMILIES = (
    *("vit", "deit", "beit", "vit_mae", "ijepa", "dinov2", "dinov2_with_registers", "dinov3_vit"),
    *TOWERS,
    *(f"{family}_vision_model" for family in TOWERS),
)
PREFIXES = {"deit": 2, "siglip": 0, "siglip2": 0, "ijepa": 0, "aimv2": 0}  # the others have a class token
ANY_SIZE = "dinov2", "dinov2_with_registers", "dinov3_vit", "siglip2"
RESAMPLING: dict[str, dict[str, Any]] = {"dinov2_with_registers": {}, "siglip2": {"mode": "bilinear"}}  # of positions

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}

# Names changed within transformers 5, so several patterns have two spellings.
RENAMES = {
    r"^(vit|deit|beit|ijepa|dinov2|dinov2_with_registers|vision_model)\.": "",
    r"^embeddings\.(patch_embeddings\.projection|patch_embeddings|patch_embedding|patch_embed)\.": "embed.",
    r"^embeddings\.rms_norm\.": "patch_norm.",
    r"^pre_layrnorm\.": "input_norm.",
    r"^(shared_position_bias|encoder\.relative_position_bias)\.": "shared.",
    r"^(encoder\.|model\.)?layers?\.": "blocks.",
    r"^head\.cls_token$": "head.probe",
    r"^head\.(k_proj|v_proj|output_proj)\.": r"head.attention.\1.",
    r"^head\.": "attention_pool.",
    r"\.(layernorm_before|layer_norm1|rms_norm1)\.": ".norm1.",
    r"\.(layernorm_after|layer_norm2|rms_norm2)\.": ".norm2.",
    r"\.(self_attn|attention\.attention)\.": ".attention.",
    r"(\.attention)?\.relative_position_bias\.": ".attention.",
    r"\.relative_position_bias_table$": ".relative_bias",
    r"\.q_proj\.": ".query.",
    r"\.k_proj\.": ".key.",
    r"\.v_proj\.": ".value.",
    r"\.in_proj_": ".qkv.",
    r"\.attention\.(o_proj|out_proj|output_proj|output\.dense)\.": ".attention.out.",
    r"\.ffn\.": ".mlp.",
    r"\.mlp\.gate_proj\.": ".mlp.gate.",
    r"\.(mlp\.fc1|mlp\.up_proj|intermediate\.dense)\.": ".mlp.up.",
    r"\.(mlp\.fc2|mlp\.down_proj|mlp\.weights_out|output\.dense)\.": ".mlp.down.",
    r"\.(layer_scale1\.lambda1|lambda_1)$": ".attention.out.scale",
    r"\.(layer_scale2\.lambda1|lambda_2)$": ".mlp.down.scale",
    r"(post_|^pooler\.)?layernorm\.|^rms_norm\.": "norm.",
    r"^(classifier|cls_classifier|visual_projection)\.": "head.",
    r"^distillation_classifier\.": "teacher_head.",
}


def known_class(module: Any) -> str | None:
    """Names the supported class that the module has or extends."""
    return next((cls.__name__ for cls in type(module).__mro__ if cls.__name__ in CLASSES), None)


def describe(module: Any, usage: Usage) -> Source:
    """Says how to rebuild a ViT of transformers as ours."""
    if (kind := known_class(module)) is None:
        raise unsupported(type(module).__name__)
    preprocess, transform, notes = own_preprocessing(module.config, usage)
    if getattr(module.config, "mask_ratio", 0):
        module = sharing_weights(module)
        module.config.mask_ratio = 0.0
        notes += ("MAE hides patches at random while it trains. Here it sees them all.",)
    config, parts = vision_config(module), mapping.renamed_parts(module, RENAMES)
    family = config.model_type.removesuffix("_vision_model")
    if not (family in ANY_SIZE or usage.input_size or usage.preprocess or preprocess.crop == pair(config.image_size)):
        raise TersaError(
            f"The model takes images of {pair(config.image_size)}, but its preprocessing makes {preprocess.crop}. "
            "Correct the size in preprocessor_config.json, or state it with --image-size."
        )
    fields = _blocks(family, config, parts) | {"image_size": preprocess.crop}
    if usage.features:  # CLIP normalises only the class token
        arch = Architecture(**mapping.unpooled(fields | ({"final_norm": "none"} if family == "clip" else {})))
    else:
        arch = Architecture(**fields | _head(kind, parts))
    labels = labels_of(module.config, arch.outputs) if "Classification" in kind and arch.outputs else None
    task = PROBLEM_TYPES.get(module.config.problem_type) if labels else "embedding" if arch.pools else "features"

    def weights() -> Weights:
        places = mapping.observed_places(source, parts, arch, lambda call: call[1]["position_embeddings"])
        return _weights(module, config, arch) | places

    def position_table() -> tuple[PositionTable, Tensor]:
        learned = arch.model_copy(update={"image_size": _learned_size(config)})
        table = PositionTable(grid=learned.grid, **RESAMPLING.get(family, {"antialias": False}))
        return table, mapping.observed_places(source, parts, learned)["positions"]

    source: Source = Source(
        library="transformers",
        module=module,
        spec=Spec(architecture=arch, preprocess=preprocess, labels=labels, task=task),
        weights=weights,
        parts=parts,
        position_table=position_table,
        forward=lambda module, pixels: _forward(kind, module, pixels) if arch.pools else features(module, pixels),
        transform=transform,
        notes=notes,
    )
    return source


def _learned_size(config: Any) -> tuple[int, int]:
    if hasattr(config, "image_size"):
        return pair(config.image_size)
    return pair(math.isqrt(config.num_patches) * config.patch_size)  # NaFlex


def _forward(kind: str, module: Any, pixels: Tensor) -> Tensor:
    if hasattr(module, "get_image_features"):
        return call(module.get_image_features, module, pixels).pooler_output
    output = call(module, module, pixels)
    if "Classification" in kind:
        return output.logits
    if kind in ("ViTModel", "DeiTModel", "ViTMAEModel"):  # their pooler is untrained in most checkpoints
        return output.last_hidden_state[:, 0]
    if kind == "IJepaModel":
        return output.last_hidden_state.mean(1)
    if kind.endswith("WithProjection"):
        return output.image_embeds
    return output.last_hidden_state.mean(1) if output.pooler_output is None else output.pooler_output


def _blocks(family: str, config: Any, parts: mapping.Parts) -> dict[str, Any]:
    swiglu = getattr(config, "use_swiglu_ffn", False)
    if config.hidden_act not in ACTIVATIONS:
        raise unsupported(f"The activation {config.hidden_act!r}")
    after_pooling = "after_pooling" if "norm" in parts else "none"
    return (
        mapping.block_switches(parts)
        | {
            "patch_size": pair(config.patch_size),
            "channels": config.num_channels,
            "depth": config.num_hidden_layers,
            "heads": config.num_attention_heads,
            "prefix": PREFIXES.get(family, 1) + getattr(config, "num_register_tokens", 0),
            "class_token": PREFIXES.get(family, 1) > 0,
            "activation": "silu" if swiglu else ACTIVATIONS[config.hidden_act],
            "gated_mlp": swiglu or "blocks.0.mlp.gate" in parts,
            "rotary": "halves" if family == "dinov3_vit" else None,
            "relative_bias": "shared" in parts or getattr(config, "use_relative_position_bias", False),
        }
        | ({"pooling": "mean", "final_norm": after_pooling} if getattr(config, "use_mean_pooling", False) else {})
    )


def _head(kind: str, parts: mapping.Parts) -> dict[str, Any]:
    fields = CLASSES[kind] | {"outputs": mapping.head_width(parts)}
    if "Classification" in kind and fields["outputs"] is None:
        raise unsupported(f"A {kind} whose classifier is not one linear layer")
    headless = fields.get("pooling") == "attention" and "attention_pool" not in parts
    return fields | ({"pooling": "mean"} if headless else {})


def _weights(module: Any, config: Any, arch: Architecture) -> Weights:
    weights = mapping.renamed(module, RENAMES)
    mapping.unfuse(weights, "qkv", ("query", "key", "value"))
    mapping.unfuse(weights, "weights_in", ("gate", "up"))
    mapping.fold_layer_scales(weights)
    mapping.average_two_heads(weights)
    mapping.add_shared_bias(weights, arch)
    if weights["embed.weight"].ndim == 2:
        mapping.channels_first(weights, arch)
    if not arch.pool_mlp:  # AIMv2's probe is the query itself
        weights["attention_pool.attention.query.weight"] = torch.eye(arch.width)
    if arch.relative_bias:
        (height, width), patch = pair(config.image_size), arch.patch_size
        weights |= resampled_places(weights, (height // patch[0], width // patch[1]), arch.grid)
    return weights
