"""timm's plain vision transformers: VisionTransformer, Eva, Beit and NaFlexVit."""

from dataclasses import replace
from typing import Any

import timm
from torch import Tensor

from tersa.adapt import from_timm, mapping
from tersa.adapt.source import Source, Weights, unsupported
from tersa.adapt.usage import Usage
from tersa.models.spec import Activation, Architecture, Pooling, PositionTable, Spec

BLOCKS = timm.models.vision_transformer.Block, timm.models.eva.EvaBlock, timm.models.beit.Block
POOLINGS: dict[str, Pooling] = {"token": "class", "avg": "mean", "map": "attention", "": "tokens"}
ACTIVATIONS: dict[str, Activation] = {
    "GELU": "gelu",
    "GELUTanh": "gelu_tanh",
    "QuickGELU": "quick_gelu",
    "ReLU": "relu",
    "SiLU": "silu",
}
RENAMES = {
    r"^(patch_embed|embeds)\.proj\.": "embed.",
    r"^(patch_embed|embeds)\.norm\.": "patch_norm.",
    r"^norm_pre\.": "input_norm.",
    r"^fc_norm\.": "norm.",
    r"^head_dist\.": "teacher_head.",
    r"^rel_pos_bias\.": "shared.",
    r"^attn_pool\.latent$": "attention_pool.probe",
    r"^attn_pool\.(q|kv|proj)\.": r"attention_pool.attn.\1.",
    r"^attn_pool\.": "attention_pool.",
    r"\.relative_position_bias_table$": ".relative_bias",
    r"\.attn\.(q|v)_bias$": r".attn.\1.bias",
    r"\.attn\.q(_proj)?(\.|_)": r".attn.query\2",
    r"\.attn\.k(_proj)?(\.|_)": r".attn.key\2",
    r"\.attn\.v(_proj)?\.": ".attn.value.",
    r"\.attn\.proj\.": ".attn.out.",
    r"\.attn\.": ".attention.",
    r"\.fc1_g\.": ".gate.",
    r"\.fc1(_x)?\.": ".up.",
    r"\.fc2\.": ".down.",
    r"\.(ls1\.gamma|gamma_1)$": ".attention.out.scale",
    r"\.(ls2\.gamma|gamma_2)$": ".mlp.down.scale",
}


def describe(module: Any, usage: Usage) -> Source:
    """Says how to rebuild one of timm's ViTs as ours."""
    module = module if usage.features else from_timm.with_plain_head(module)
    preprocess, transform, notes = from_timm.own_preprocessing(module, usage)
    as_built, module = module, from_timm.at_size(module, preprocess.crop)
    parts = mapping.renamed_parts(module, RENAMES)
    arch = _architecture(module, parts, preprocess.crop, usage.features)
    config = getattr(module, "pretrained_cfg", {})
    classifies = arch.outputs and not from_timm.projects(config, arch.outputs)
    labels = from_timm.labels_of(config, arch.outputs or 0) if classifies else None
    spec = Spec(
        architecture=arch, preprocess=preprocess, labels=labels, task=from_timm.task_of(config) if labels else None
    )

    def position_table() -> tuple[PositionTable, Tensor]:
        learned = arch.model_copy(update={"image_size": from_timm.built_size(as_built) or arch.image_size})
        run, own = replace(source, module=as_built), mapping.renamed_parts(as_built, RENAMES)
        return PositionTable(grid=learned.grid), mapping.observed_places(run, own, learned)["positions"]

    source: Source = Source(
        library="timm",
        module=module,
        spec=spec,
        weights=lambda: _weights(module, arch) | mapping.observed_places(source, parts, arch, _rotation),
        parts=parts,
        position_table=position_table,
        forward=from_timm.features if usage.features else from_timm.outputs,
        transform=transform,
        notes=notes,
    )
    return source


def _architecture(module: Any, parts: mapping.Parts, size: tuple[int, int], features: bool) -> Architecture:
    block: Any = module.blocks[0]
    embed = getattr(module, "embeds", None) or module.patch_embed
    if not isinstance(block, BLOCKS):
        raise unsupported(f"timm's {type(block).__name__}")
    if not isinstance(embed, timm.layers.PatchEmbed | timm.models.naflexvit.NaFlexEmbeds):
        raise unsupported("A patch embedding other than one linear layer")
    attention, mlp = parts["blocks.0.attention"], parts["blocks.0.mlp"]
    if (activation := type(mlp.act).__name__) not in ACTIVATIONS:
        raise unsupported(f"A ViT with {activation}")
    rotary = "halves" if getattr(attention, "rotate_half", False) else "interleaved"
    before, after = ("Identity" not in type(norm).__name__ for norm in (module.norm, module.fc_norm))
    fields = mapping.block_switches(parts) | {
        "image_size": size,
        "patch_size": embed.patch_size,
        "channels": from_timm.input_channels(module),
        "depth": len(module.blocks),
        "heads": attention.num_heads,
        "prefix": module.num_prefix_tokens,
        "class_token": getattr(module, "cls_token", getattr(embed, "cls_token", None)) is not None,
        "activation": "gelu_tanh" if getattr(mlp.act, "approximate", "") == "tanh" else ACTIVATIONS[activation],
        "gated_mlp": isinstance(mlp, timm.layers.GluMlp | timm.layers.SwiGLU),
        "final_norm": "before_pooling" if before else "after_pooling" if after else "none",
        "rotary": rotary if "rope" in parts else None,
        "relative_bias": "shared" in parts or getattr(attention, "relative_position_bias_table", None) is not None,
    }
    return Architecture(**(mapping.unpooled(fields) if features else fields | _head(module, parts)))


def _head(module: Any, parts: mapping.Parts) -> dict[str, Any]:
    if module.global_pool not in POOLINGS or (not module.global_pool and "head" in parts):
        raise unsupported(f"A ViT with global_pool={module.global_pool!r}")
    if (distilled := hasattr(module, "dist_token")) and "head" not in parts:
        raise unsupported("A distilled DeiT without its heads")
    pool, pool_mlp = parts.get("attention_pool"), parts.get("attention_pool.mlp.down")
    heads = pool and pool.num_heads
    return {
        "pooling": "two_tokens" if distilled else POOLINGS[module.global_pool],
        "pool_prefix": getattr(module, "pool_include_prefix", pool is not None),
        "pool_heads": None if heads == module.blocks[0].attn.num_heads else heads,
        "pool_mlp": pool is None or pool_mlp is not None,
        "pool_mlp_width": pool_mlp and pool_mlp.in_features,
        "outputs": mapping.head_width(parts),
    }


def _weights(module: Any, arch: Architecture) -> Weights:
    weights, mlp = mapping.renamed(module, RENAMES), module.blocks[0].mlp
    mapping.unfuse(weights, "qkv", ("query", "key", "value"))
    mapping.unfuse(weights, "kv", ("key", "value"))
    if isinstance(mlp, timm.layers.GluMlp):
        mapping.unfuse(weights, "mlp.up", ("mlp.up", "mlp.gate") if mlp.gate_last else ("mlp.gate", "mlp.up"))
    if weights["embed.weight"].ndim == 2 and getattr(module.embeds, "channels_last", True):
        mapping.channels_first(weights, arch)
    mapping.fold_layer_scales(weights)
    mapping.average_two_heads(weights)
    mapping.add_shared_bias(weights, arch)
    return weights


def _rotation(call: mapping.Call) -> tuple[Tensor, Tensor]:
    sin, cos = call[1]["rope"].chunk(2, -1)
    return cos, sin
