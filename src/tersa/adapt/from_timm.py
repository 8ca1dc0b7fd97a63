"""timm's VisionTransformer."""

import copy
import math
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import create_transform, resolve_model_data_config
from torch import nn
from transformers import PreTrainedConfig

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
from tersa.models.spec import Activation, Architecture, Pooling, Spec, TaskName

POOLINGS: dict[str, Pooling] = {"token": "class", "avg": "mean", "map": "attention"}
ACTIVATIONS: dict[str, Activation] = {
    "GELU": "gelu",
    "GELUTanh": "gelu_tanh",
    "QuickGELU": "quick_gelu",
    "ReLU": "relu",
    "SiLU": "silu",
}
CLIP_WIDTHS = 512, 640, 768, 1024, 1280  # of the projections of timm's CLIP towers
RENAMES = {
    r"^patch_embed\.proj\.": "embed.",
    r"^norm_pre\.": "input_norm.",
    r"^fc_norm\.": "norm.",
    r"^head_dist\.": "teacher_head.",
    r"^attn_pool\.latent$": "attention_pool.probe",
    r"^attn_pool\.(q|kv|proj)\.": r"attention_pool.attn.\1.",
    r"^attn_pool\.": "attention_pool.",
    r"\.attn\.q\.": ".attn.query.",
    r"\.attn\.proj\.": ".attn.out.",
    r"\.attn\.": ".attention.",
    r"\.fc1_g\.": ".gate.",
    r"\.fc1(_x)?\.": ".up.",
    r"\.fc2\.": ".down.",
    r"\.ls1\.gamma$": ".attention.out.scale",
    r"\.ls2\.gamma$": ".mlp.down.scale",
}


def hub_id(name: str) -> str | None:
    """Where the weights of a timm name are, or None if it is not one."""
    if "/" in name or not timm.is_model(name):
        return None
    config = pretrained_config(name)
    if config is None or not config.hf_hub_id:
        raise TersaError(
            f"timm has no pretrained weights for {name} on the hub. Train it with `tersa train` and pass that folder "
            "or, in Python, pass the module itself."
        )
    return config.hf_hub_id


def pretrained_config(name: str) -> timm.models.PretrainedCfg | None:
    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise TersaError(f"{error} timm.list_pretrained() has the names that timm knows.") from error


def is_vit(architecture: str) -> bool:
    return any(timm.models.is_model_in_modules(architecture, [module]) for module in ("vision_transformer", "deit"))


def labels_of(config: dict[str, Any], outputs: int) -> tuple[str, ...]:
    return _own_labels(config, outputs) or default_labels(outputs)


def task_of(config: dict[str, Any]) -> TaskName | None:
    return PROBLEM_TYPES.get(config.get("problem_type"))


def projects(config: dict[str, Any], outputs: int) -> bool:
    """A CLIP tower keeps its projection in the head, so it has outputs but no classes, until it is fine-tuned."""
    name = f"{config.get('architecture')}.{config.get('tag')}"
    untouched = "ft_" not in name and outputs in CLIP_WIDTHS and not (_own_labels(config, outputs) or task_of(config))
    return "clip" in name and untouched


def _own_labels(config: dict[str, Any], outputs: int) -> tuple[str, ...]:
    """timm takes a list of names, or a table of them by index."""
    names = config.get("label_names") or []
    if isinstance(names, dict):
        names = [name for index in range(outputs) if (name := names.get(str(index), names.get(index))) is not None]
    return tuple(map(str, names)) if len(names) == outputs and names[0] != "LABEL_0" else ()


def fetch(folder: Path, config: dict[str, Any]) -> nn.Module:
    """Loads a folder with config.json and model.safetensors, which timm prefers to any pickle beside it."""
    module: Any = timm.create_model(f"local-dir:{folder}", pretrained=True)
    module.pretrained_cfg["problem_type"] = config.get("problem_type")
    return module


def out_of_wrapper(wrapper: Any) -> nn.Module:
    """transformers keeps the preprocessing and the labels in its own config, and leaves timm's at their defaults."""
    if not isinstance(config := getattr(wrapper, "config", None), PreTrainedConfig):  # the user's own wrapper
        return wrapper
    module = copy.copy(wrapper.timm_model)
    own = {"label_names": config.id2label, "problem_type": config.problem_type}
    module.pretrained_cfg = module.pretrained_cfg | (getattr(config, "pretrained_cfg", None) or {}) | own
    return module


def with_plain_head(module: Any) -> nn.Module:
    """People replace timm's classifier with a Linear, often after a Dropout, and timm's count of classes goes stale."""
    name = getattr(module, "pretrained_cfg", {}).get("classifier", "head")
    head: Any = dict(module.named_modules()).get(str(name))
    linear = head
    if type(head) is nn.Sequential:
        layers = [part for part in head if not isinstance(part, nn.Dropout | nn.Identity)]
        if [type(layer) for layer in layers] != [nn.Linear]:
            raise unsupported(f"A classifier of {', '.join(type(part).__name__ for part in head)}, not one Linear,")
        [linear] = layers
    if not isinstance(linear, nn.Linear) or (linear is head and linear.out_features == module.num_classes):
        return module
    module = copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
    module.set_submodule(name, linear)
    module.num_classes = linear.out_features
    return module


def describe(module: Any, preprocess: Preprocess | None) -> Source:
    architecture = _architecture(module)
    transform, notes = None, []
    if preprocess is None:
        data = resolve_model_data_config(module) | {"input_size": (3, *architecture.image_size)}
        preprocess, transform = preprocessing(data), create_transform(**data)
        if not hasattr(module, "pretrained_cfg"):
            notes.append("The model has no pretrained_cfg, so timm's default preprocessing is assumed.")
    config = getattr(module, "pretrained_cfg", {})
    outputs = architecture.outputs
    labels = labels_of(config, outputs) if outputs and not projects(config, outputs) else None
    spec = Spec(
        architecture=architecture, preprocess=preprocess, labels=labels, task=task_of(config) if labels else None
    )
    return Source("timm", module, spec, lambda: _weights(module, architecture), transform=transform, notes=tuple(notes))


def _architecture(module: Any) -> Architecture:
    block, embed = module.blocks[0], getattr(module.patch_embed, "proj", None)
    if not isinstance(block, timm.models.vision_transformer.Block):
        raise unsupported(f"timm's {type(block).__name__}")
    if not isinstance(module.patch_embed, timm.layers.PatchEmbed) or embed is None or embed.in_channels != 3:
        raise unsupported("A patch embedding other than one convolution over RGB")
    mlp: Any = block.mlp
    activation = type(mlp.act).__name__
    if module.global_pool not in POOLINGS or activation not in ACTIVATIONS:
        raise unsupported(f"A ViT with global_pool={module.global_pool!r} and {activation}")
    if not isinstance(module.head, nn.Linear | nn.Identity) or not isinstance(block.norm1, nn.LayerNorm):
        raise unsupported(f"A ViT with {type(block.norm1).__name__} and a {type(module.head).__name__} head")
    distilled = hasattr(module, "dist_token")
    if distilled and not isinstance(module.head, nn.Linear):
        raise unsupported("A distilled DeiT without its heads")
    before, after = (not isinstance(norm, nn.Identity) for norm in (module.norm, module.fc_norm))
    return Architecture(
        image_size=module.patch_embed.img_size,
        patch_size=module.patch_embed.patch_size,
        width=module.embed_dim,
        depth=len(module.blocks),
        heads=block.attn.num_heads,
        mlp_width=mlp.fc2.in_features,
        prefix=module.num_prefix_tokens,
        class_token=module.cls_token is not None,
        activation="gelu_tanh" if getattr(mlp.act, "approximate", "") == "tanh" else ACTIVATIONS[activation],
        gated_mlp=isinstance(mlp, timm.layers.GluMlp | timm.layers.SwiGLU),
        norm_eps=block.norm1.eps,
        input_norm=not isinstance(module.norm_pre, nn.Identity),
        final_norm="before_pooling" if before else "after_pooling" if after else "none",
        pooling="two_tokens" if distilled else POOLINGS[module.global_pool],
        pool_prefix=module.pool_include_prefix,
        pool_mlp_width=module.attn_pool.mlp.fc2.in_features if module.attn_pool is not None else None,
        outputs=getattr(module.head, "out_features", None),
    )


def _weights(module: Any, architecture: Architecture) -> Weights:
    weights = renamed(module, RENAMES)
    unfuse(weights, "qkv", ("query", "key", "value"))
    unfuse(weights, "kv", ("key", "value"))
    mlp = module.blocks[0].mlp
    if isinstance(mlp, timm.layers.GluMlp):
        unfuse(weights, "mlp.up", ("mlp.up", "mlp.gate") if mlp.gate_last else ("mlp.gate", "mlp.up"))
    fold_layer_scales(weights)
    average_two_heads(weights)
    tokens = ["cls_token", "dist_token", "reg_token"]
    placed = "pos_embed" in weights and not module.no_embed_class
    positions = weights.pop("pos_embed", torch.zeros(architecture.patches, architecture.width))
    place_tokens(weights, positions, tokens if placed else [], [] if placed else tokens)
    return weights


def preprocessing(data: dict[str, Any]) -> Preprocess:
    crop = tuple(data["input_size"][1:])
    height, width = (math.floor(side / data["crop_pct"]) for side in crop)
    if data["crop_mode"] != "squash" and (data["crop_mode"] != "center" or height != width):
        raise unsupported(f"timm's {data['crop_mode']!r} crop to {crop} (in Python, pass preprocess=)")
    return Preprocess(
        resize=(height, width) if data["crop_mode"] == "squash" else height,
        crop=crop,
        interpolation=data["interpolation"],
        mean=data["mean"],
        std=data["std"],
        crop_rounding="nearest",
    )
