"""timm's convolutional networks, UniForm included."""

import copy
from typing import Any

import timm
import torch
from timm.data import resolve_data_config, resolve_model_data_config
from torch import nn

from tersa.adapt import from_timm
from tersa.adapt.imagenet import default_labels
from tersa.adapt.importer import probe_pixels
from tersa.adapt.source import Original, inference, reproduces
from tersa.errors import Unsupported
from tersa.models.build import new_network
from tersa.models.network_spec import NetworkSpec
from tersa.models.networks.base import Network, network_attention
from tersa.models.preprocess import Preprocess
from tersa.models.sequence.spec import PIXEL_MODEL, Mixing
from tersa.models.uniform import UniForm

PIXELS = Preprocess(resize=(32, 32), crop=(32, 32), interpolation="bilinear", mean=(0.5,) * 3, std=(0.25,) * 3)


def is_cnn(module: nn.Module) -> bool:
    """Whether it is timm's and no plain ViT. Building the network shows if it really makes feature maps."""
    named = "architecture" in getattr(module, "pretrained_cfg", {})
    return named and hasattr(module, "forward_features") and not isinstance(module, from_timm.VITS)


def untrained_spec(name: str) -> NetworkSpec | None:
    """Returns the spec for a timm name or one of ours, with no download. A ViT's or an unknown name gives None."""
    if name == PIXEL_MODEL:
        return NetworkSpec(backbone=name, mixing=Mixing(), preprocess=PIXELS, labels=default_labels(10))
    name = name.removeprefix("timm/")
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture) or from_timm.is_vit(architecture):
        return None
    fields = (from_timm.pretrained_config(name) or timm.models.PretrainedCfg()).to_dict()
    preprocess = from_timm.preprocessing(resolve_data_config(pretrained_cfg=fields))
    return NetworkSpec(backbone=architecture, preprocess=preprocess, labels=default_labels(1000))


def network_of(original: Original) -> Network | None:
    """Our network, if the original is one of timm's or ours that gives a vector, and is run as a whole."""
    module, pixels = original.module, probe_pixels(original.spec.preprocess)
    if original.spec.detects or not (isinstance(module, Network) or is_cnn(module)):
        return None
    try:
        network = module if isinstance(module, Network) else import_network(module, original.spec.preprocess)
    except Unsupported:
        return None
    network = copy.deepcopy(network).eval().requires_grad_(False)
    network.spec = network.spec.model_copy(update={"task": original.spec.task})
    return network if reproduces(original(pixels), network(pixels)) else None


def import_network(module: Any, preprocess: Preprocess | None = None) -> Network:
    """Our network, with its own copy of the weights, once it gives the original's output."""
    module = from_timm.with_plain_head(module)
    config, classes = module.pretrained_cfg, module.num_classes
    attention = module.attention if isinstance(module, UniForm) else None
    network = new_network(
        NetworkSpec(
            backbone=config["architecture"],
            attention=network_attention(attention, config["architecture"]),
            preprocess=preprocess or from_timm.preprocessing(resolve_model_data_config(module)).with_channels(3),
            labels=from_timm.labels_of(config, classes) if classes else None,
            task="embedding" if not classes or from_timm.projects(config, classes) else from_timm.task_of(config),
        )
    )
    differs = Unsupported(
        f"This {config['architecture']} is not the one that timm builds by that name, so Tersa could not save it.",
        "Create it with no options but num_classes.",
    )
    try:
        network.backbone.load_state_dict(module.state_dict())
    except RuntimeError as error:
        raise differs from error
    pixels = torch.randn(2, 3, *network.preprocess.crop, generator=torch.Generator().manual_seed(0))
    with inference(module):
        expected, actual = module(pixels), network(pixels)
    if not reproduces(expected, actual):
        raise differs
    return network
