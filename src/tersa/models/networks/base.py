"""What every network shares, and the classifier."""

import math
from threading import get_ident
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from tersa.errors import TersaError, Unsupported, first_line
from tersa.models.attentions import NO_ATTENTION, builders, saved_name
from tersa.models.hooks import watching
from tersa.models.network_spec import NetworkSpec
from tersa.models.networks.pixels import PixelTransformer
from tersa.models.rebuild import load_matching
from tersa.models.uniform import SIZES
from tersa.nn.fade_in import FadeIn

LEVELS = 3  # the maps, of different sizes, that a detector reads
BLOCK_HEADS = 8  # or as many of them as divide the channels


def network_attention(name: str | None, backbone: str) -> str | None:
    """Returns the saved name of the block at a CNN's end, or of what replaces UniForm's own attention."""
    if name is None or name == NO_ATTENTION:
        return None
    saved = saved_name(name, "uniform", "block") if backbone in SIZES else saved_name(name, "block")
    return None if saved == "reuse" else saved


def own_attention(spec: NetworkSpec) -> str | None:
    """What takes the place of UniForm's own attention, if anything does."""
    return spec.attention if spec.backbone in SIZES and spec.attention in builders("uniform") else None


def end_block(spec: NetworkSpec) -> str | None:
    """The block on the backbone's last map, if there is one."""
    return None if own_attention(spec) else network_attention(spec.attention, spec.backbone)


class Network(nn.Module):
    """`features` is the backbone, and `finish` all that follows it."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        if not (spec.mixing or timm.is_model(spec.backbone)):
            raise TersaError(f"This version of timm has no {spec.backbone}. Check the spelling, or upgrade timm.")
        self.spec, self.preprocess, self.labels = spec, spec.preprocess, spec.labels
        own: dict[str, Any] = {"attention": spec.attention} if own_attention(spec) else {}
        classes = 0 if spec.detects else len(spec.labels or ())
        self.backbone: Any = (
            PixelTransformer(spec.preprocess.crop, classes, spec.mixing)
            if spec.mixing
            else timm.create_model(spec.backbone, num_classes=classes, **own)
        )
        self.taps: list[str] = []  # the modules whose outputs go with the last map
        self.shapes = self._probe()
        channels = self.shapes[-1][0]
        self.attention: nn.Module = nn.Identity()
        if block := end_block(spec):
            self.attention = FadeIn(builders("block")[block](channels, math.gcd(channels, BLOCK_HEADS)), channels)

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.finish(self.features(pixel_values))

    def features(self, pixel_values: Tensor) -> list[Tensor]:
        """Returns the backbone's maps, from the largest to the smallest."""
        taps, maps, thread = [self.backbone.get_submodule(name) for name in self.taps], {}, get_ident()

        def keep(layer: nn.Module, _: object, output: Tensor) -> None:
            if get_ident() == thread:  # another may be running this same network
                maps[layer] = output

        with watching(taps, keep):
            last = self.last_map(pixel_values)
        return [*(maps[layer] for layer in taps), last]

    def last_map(self, pixel_values: Tensor) -> Tensor:
        return self.backbone.forward_features(pixel_values.contiguous(memory_format=torch.channels_last))

    def finish(self, maps: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def classifier_names(self) -> tuple[str, ...]:
        """How the names of the weights begin that belong to particular classes."""
        raise NotImplementedError

    def batch_norms(self) -> list[_BatchNorm]:
        """The backbone's. Without any, as in ConvNeXt, pretrained weights bear only a transformer's learning rate."""
        return batch_norms(self.backbone)

    @torch.no_grad()
    def blank_maps(self) -> list[Tensor]:
        """Returns the maps of a blank image, while the network is being built. BatchNorm learns nothing."""
        self.backbone.eval()
        maps = self.features(torch.zeros(1, 3, *self.preprocess.crop))
        self.backbone.train()
        return maps

    def _probe(self) -> list[torch.Size]:
        """Chooses the taps, and returns the shape of each map."""
        if self.spec.detects:
            self.taps = list(dict.fromkeys(level["module"] for level in getattr(self.backbone, "feature_info", [])))
            if not self.taps or not {name for name, _ in self.backbone.named_modules() if name}.issuperset(self.taps):
                raise TersaError(
                    f"timm does not say which layers of {self.spec.backbone} give its feature maps, which a detector "
                    "needs. Choose another backbone."
                )
        try:
            *maps, last = self.blank_maps()
        except (RuntimeError, AssertionError, ValueError, AttributeError, KeyError) as error:
            raise TersaError(
                f"{self.spec.backbone} does not run at {self.preprocess.crop} pixels ({first_line(error)}). "
                "Choose another --image-size, or another backbone."
            ) from error
        if not (isinstance(last, Tensor) and last.ndim == 4 and getattr(self.backbone, "output_fmt", "NCHW") == "NCHW"):
            raise Unsupported(
                f"{self.spec.backbone} is neither a plain vision transformer nor a CNN.", "Choose one that is."
            )
        by_size = {
            tapped.shape[2:]: (name, tapped.shape[1:])
            for name, tapped in zip(self.taps, maps, strict=True)
            if isinstance(tapped, Tensor) and tapped.shape[2:] != last.shape[2:]
        }
        chosen = dict(list(by_size.values())[1 - LEVELS :])
        self.taps = list(chosen)
        return [*chosen.values(), last.shape[1:]]


class Classifier(Network):
    """(B, 3, H, W) pixels in; logits, or an embedding, out."""

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.finish([self.last_map(pixel_values)])  # with no hooks, so that it compiles whole

    def finish(self, maps: list[Tensor]) -> Tensor:
        return self.backbone.forward_head(self.attention(maps[-1]))

    def classifier_names(self) -> tuple[str, ...]:
        classifier = self.backbone.get_classifier()
        return tuple(f"{name}." for name, module in self.named_modules() if module is classifier)


def carry_over(old: Network, new: Network) -> set[str]:
    """Copies each weight that means the same in both, and returns the names of those that start afresh."""
    stale = list[str]()
    if old.spec.attention != new.spec.attention:
        stale.append("attention.")
    if old.spec.mixing != new.spec.mixing:
        stale.append("backbone.layers.")
    if old.labels != new.labels:
        stale += new.classifier_names()
    if own_attention(old.spec) != own_attention(new.spec):
        stale += [name for name in new.state_dict() if ".attention." in name]
    return load_matching(new, old.state_dict(), stale)


def batch_norms(module: nn.Module) -> list[_BatchNorm]:
    """Lists a module's BatchNorm layers."""
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]


def spec_of(base: Network | NetworkSpec) -> NetworkSpec:
    """Returns a network's spec, or the spec itself."""
    return base.spec if isinstance(base, Network) else base
