"""torchvision's VisionTransformer."""

from typing import Any

from torch import nn

from tersa.adapt.imagenet import default_labels
from tersa.adapt.source import Source, Weights, place_tokens, renamed, unfuse, unsupported
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Architecture, Spec

RENAMES = {
    r"^conv_proj\.": "embed.",
    r"^encoder\.layers\.encoder_layer_": "blocks.",
    r"^encoder\.ln\.": "norm.",
    r"^heads\.(head\.|0\.)?": "head.",
    r"\.ln_(\d)\.": r".norm\1.",
    r"\.self_attention\.in_proj_": ".attention.qkv.",
    r"\.self_attention\.out_proj\.": ".attention.out.",
    r"\.mlp\.0\.": ".mlp.up.",
    r"\.mlp\.3\.": ".mlp.down.",
}


def describe(module: Any, preprocess: Preprocess | None) -> Source:
    heads = [part for part in module.heads.modules() if not isinstance(part, nn.Sequential | nn.Identity)]
    if not isinstance(module.conv_proj, nn.Conv2d) or [type(head) for head in heads] not in ([], [nn.Linear]):
        raise unsupported("A ViT with a convolutional stem or with more than one layer in its head")
    block, size = module.encoder.layers[0], module.image_size
    architecture = Architecture(
        image_size=(size, size),
        patch_size=module.conv_proj.kernel_size,
        width=module.hidden_dim,
        depth=len(module.encoder.layers),
        heads=block.num_heads,
        mlp_width=module.mlp_dim,
        prefix=1,
        norm_eps=block.ln_1.eps,
        outputs=heads[0].out_features if heads else None,
    )
    notes: tuple[str, ...] = ()
    if preprocess is None:
        preprocess = Preprocess(
            resize=size * 8 // 7,
            crop=(size, size),
            interpolation="bilinear",
            mean=(0.485, 0.456, 0.406),
            std=(0.229, 0.224, 0.225),
            crop_rounding="nearest",
        )
        notes = (
            "A torchvision model does not carry its preprocessing, so that of ViT_B_16_Weights.IMAGENET1K_V1 is "
            "assumed. For another, pass preprocess=tersa.Preprocess(...).",
        )
    labels = default_labels(architecture.outputs) if architecture.outputs else None
    spec = Spec(architecture=architecture, preprocess=preprocess, labels=labels)
    return Source("torchvision", module, spec, lambda: _weights(module), notes=notes)


def _weights(module: nn.Module) -> Weights:
    weights = renamed(module, RENAMES)
    unfuse(weights, "qkv", ("query", "key", "value"))
    place_tokens(weights, weights.pop("encoder.pos_embedding"), ["class_token"], [])
    return weights
