"""ViT, DeiT, DINOv2, and the vision towers of CLIP and SigLIP, from transformers."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from tersa.adapt.hub import from_pretrained
from tersa.adapt.imagenet import default_labels
from tersa.adapt.source import (
    PROBLEM_TYPES,
    Source,
    Weights,
    average_two_heads,
    fold_layer_scales,
    place_tokens,
    renamed,
    unfuse,
    unsupported,
)
from tersa.errors import TersaError
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Activation, Architecture, Spec

# What each class does after its blocks, where that is not "normalise, then read the class token".
CLASSES: dict[str, dict[str, Any]] = {
    "ViTModel": {},
    "ViTForImageClassification": {},
    "DeiTModel": {},
    "DeiTForImageClassification": {},
    "DeiTForImageClassificationWithTeacher": {"pooling": "two_tokens"},
    "Dinov2Model": {},
    "Dinov2ForImageClassification": {"pooling": "class_and_mean"},
    "Dinov2WithRegistersModel": {},
    "Dinov2WithRegistersForImageClassification": {"pooling": "class_and_mean"},
    "CLIPModel": {},
    "CLIPVisionModel": {},
    "CLIPVisionModelWithProjection": {},
    "CLIPForImageClassification": {"pooling": "mean", "final_norm": "none"},
    "SiglipModel": {"pooling": "attention"},
    "SiglipVisionModel": {"pooling": "attention"},
    "SiglipForImageClassification": {"pooling": "mean"},
}

# For a checkpoint that was saved from another class, such as a masked-image model: its backbone.
BACKBONES = {
    "vit": "ViTModel",
    "deit": "DeiTModel",
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "clip": "CLIPModel",
    "clip_vision_model": "CLIPVisionModel",
    "siglip": "SiglipModel",
    "siglip_vision_model": "SiglipVisionModel",
    "timm_wrapper": "TimmWrapperForImageClassification",
}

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
    r"^(vit|deit|dinov2|dinov2_with_registers|vision_model)\.": "",
    r"^embeddings\.(patch_embeddings\.projection|patch_embedding)\.": "embed.",
    r"^embeddings\.position_embedding(s|\.weight)$": "positions",
    r"^embeddings\.(cls_token|class_embedding)$": "class",
    r"^pre_layrnorm\.": "input_norm.",
    r"^(encoder\.)?layers?\.": "blocks.",
    r"^head\.": "attention_pool.",
    r"\.(layernorm_before|layer_norm1)\.": ".norm1.",
    r"\.(layernorm_after|layer_norm2)\.": ".norm2.",
    r"\.(self_attn|attention\.attention)\.": ".attention.",
    r"\.q_proj\.": ".query.",
    r"\.k_proj\.": ".key.",
    r"\.v_proj\.": ".value.",
    r"\.in_proj_": ".qkv.",
    r"\.attention\.(o_proj|out_proj|output\.dense)\.": ".attention.out.",
    r"\.mlp\.gate_proj\.": ".mlp.gate.",
    r"\.(mlp\.fc1|mlp\.up_proj|intermediate\.dense)\.": ".mlp.up.",
    r"\.(mlp\.fc2|mlp\.down_proj|mlp\.weights_out|output\.dense)\.": ".mlp.down.",
    r"\.layer_scale1\.lambda1$": ".attention.out.scale",
    r"\.layer_scale2\.lambda1$": ".mlp.down.scale",
    r"(post_)?layernorm\.": "norm.",
    r"^(classifier|cls_classifier|visual_projection)\.": "head.",
    r"^distillation_classifier\.": "teacher_head.",
}


def fetch(name: str, config: dict[str, Any]) -> nn.Module:
    """Loads a checkpoint from the hub or a folder, as the class that saved it."""
    family = config.get("model_type")
    if family not in BACKBONES:
        raise unsupported(f"{name} is a {family or 'nameless'} model, which")
    known = [*CLASSES, "TimmWrapperModel"]
    kind = getattr(transformers, next((k for k in config.get("architectures") or [] if k in known), BACKBONES[family]))
    module, loading = from_pretrained(kind, name, use_safetensors=True, dtype=torch.float32, output_loading_info=True)
    module.config.name_or_path = name  # with its revision, for the image processor
    if missing := sorted(key for key in loading["missing_keys"] if not re.search("pooler|mask_token", key)):
        raise TersaError(f"{name} has no weights for {missing[0]} and {len(missing) - 1} more. Save the whole model.")
    return module


def describe(module: Any, preprocess: Preprocess | None) -> Source:
    kind = next((cls.__name__ for cls in type(module).__mro__ if cls.__name__ in CLASSES), None)
    if kind is None:
        raise unsupported(type(module).__name__)
    config = getattr(module.config, "vision_config", module.config)
    if config.num_channels != 3:
        raise unsupported(f"A model of {config.num_channels} input channels")
    processor: Any = None
    notes: tuple[str, ...] = ()
    if preprocess is None:
        processor, notes = _processor(module, config)
        preprocess = _preprocess(processor)
    architecture = _architecture(kind, module, config, preprocess.crop)
    if "Classification" in kind and architecture.outputs is None:
        raise unsupported(f"A {kind} whose classifier is not one linear layer")
    labels = _labels(module.config, architecture.outputs or 0) if "Classification" in kind else None
    task = PROBLEM_TYPES.get(module.config.problem_type) if labels else "embedding"
    return Source(
        "transformers",
        module,
        Spec(architecture=architecture, preprocess=preprocess, labels=labels, task=task),
        weights=lambda: _weights(module, config, architecture),
        forward=lambda module, pixels: _forward(kind, module, pixels),
        transform=processor and (lambda image: processor(images=image, return_tensors="pt")["pixel_values"][0]),
        notes=notes,
    )


def _forward(kind: str, module: Any, pixels: Tensor) -> Tensor:
    if kind in ("CLIPModel", "SiglipModel"):
        return module.get_image_features(pixel_values=pixels).pooler_output
    output = module(pixel_values=pixels, return_dict=True)
    if "Classification" in kind:
        return output.logits
    if kind in ("ViTModel", "DeiTModel"):  # their pooler is untrained in most checkpoints
        return output.last_hidden_state[:, 0]
    return output.image_embeds if kind.endswith("WithProjection") else output.pooler_output


def _architecture(kind: str, module: Any, config: Any, image_size: tuple[int, int]) -> Architecture:
    family = config.model_type.removesuffix("_vision_model")
    gated = getattr(config, "use_swiglu_ffn", False)
    if config.hidden_act not in ACTIVATIONS:
        raise unsupported(f"The activation {config.hidden_act!r}")
    if not family.startswith("dinov2") and image_size != _pair(config.image_size):
        raise TersaError(
            f"The model takes images of {_pair(config.image_size)}, but its preprocessing makes {image_size}. "
            "Correct the size in preprocessor_config.json."
        )
    layers = [(name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.Linear)]
    head = next((layer for name, layer in layers if name.endswith(("classifier", "visual_projection"))), None)
    down = r"(?<!attention)\.(mlp\.fc2|mlp\.down_proj|mlp\.weights_out|output\.dense)$"
    mlp = next((layer for name, layer in layers if re.search(down, name) and "text_model" not in name), None)
    if mlp is None:
        raise unsupported(f"A {kind} whose layers have been replaced (merge any adapters first)")
    return Architecture(
        image_size=image_size,
        patch_size=_pair(config.patch_size),
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        mlp_width=mlp.in_features,
        prefix={"deit": 2, "siglip": 0}.get(family, 1) + getattr(config, "num_register_tokens", 0),
        class_token=family != "siglip",
        activation="silu" if gated else ACTIVATIONS[config.hidden_act],
        gated_mlp=gated,
        norm_eps=config.layer_norm_eps,
        input_norm=family == "clip",
        outputs=head.out_features if head is not None else None,
        **CLASSES[kind],
    )


def _weights(module: nn.Module, config: Any, architecture: Architecture) -> Weights:
    weights = renamed(module, RENAMES)
    unfuse(weights, "qkv", ("query", "key", "value"))
    unfuse(weights, "weights_in", ("gate", "up"))
    fold_layer_scales(weights)
    average_two_heads(weights)
    place_tokens(
        weights, weights.pop("positions"), ["class", "embeddings.distillation_token"], ["embeddings.register_tokens"]
    )
    trained = tuple(
        side // patch for side, patch in zip(_pair(config.image_size), architecture.patch_size, strict=True)
    )
    if trained != architecture.grid:
        # DINOv2 resamples its positions on every call; once is enough.
        grid = weights["positions"].mT.unflatten(2, trained)
        antialias = config.model_type == "dinov2_with_registers"
        grid = nn.functional.interpolate(grid, architecture.grid, mode="bicubic", antialias=antialias)
        weights["positions"] = grid.flatten(2).mT
    return weights


def _processor(module: Any, config: Any) -> tuple[Any, tuple[str, ...]]:
    origin = module.config.name_or_path
    if origin and (not Path(origin).is_dir() or any(Path(origin).glob("*processor_config.json"))):
        return from_pretrained(transformers.AutoImageProcessor, origin, trust_remote_code=False), ()
    height, width = _pair(config.image_size)
    size = {"height": height, "width": width}
    family = config.model_type.removesuffix("_vision_model").removesuffix("_with_registers")
    processor: Any
    if family == "clip":
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": max(height, width)}, crop_size=size)
    elif family == "dinov2":
        size = {side: min(pixels, 224) for side, pixels in size.items()}
        processor = transformers.BitImageProcessor(
            size={"shortest_edge": max(size.values()) * 8 // 7},
            crop_size=size,
            image_mean=transformers.image_utils.IMAGENET_DEFAULT_MEAN,
            image_std=transformers.image_utils.IMAGENET_DEFAULT_STD,
        )
    else:
        processor = (transformers.SiglipImageProcessor if family == "siglip" else transformers.ViTImageProcessor)(
            size=size
        )
    return processor, (
        f"The model has no preprocessor_config.json, so the usual preprocessing of {family} is assumed. "
        "If it was trained with another, save its image processor beside it.",
    )


def _preprocess(processor: Any) -> Preprocess:
    size = {name: pixels for name, pixels in dict(processor.size).items() if pixels}
    crop = dict(processor.crop_size) if getattr(processor, "do_center_crop", False) else size
    if not crop.get("height") or set(size) not in ({"height", "width"}, {"shortest_edge"}):
        raise unsupported(f"Preprocessing to a size that varies ({size})")
    unit = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    return Preprocess.model_validate(
        {
            "resize": size.get("shortest_edge") or (size["height"], size["width"]),
            "crop": (crop["height"], crop["width"]),
            "interpolation": Image.Resampling(processor.resample).name.lower(),
            "mean": (torch.tensor(mean, dtype=torch.float64).expand(3) / unit).tolist(),
            "std": (torch.tensor(std, dtype=torch.float64).expand(3) / unit).tolist(),
        }
    )


def _labels(config: Any, outputs: int) -> tuple[str, ...]:
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    return labels if len(labels) == outputs and labels[0] != "LABEL_0" else default_labels(outputs)


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])
