"""Training a convolutional network, from pretrained weights or from none."""

import hashlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tersa.data.examples import Examples
from tersa.errors import TersaError
from tersa.kinds.network import NetworkKind
from tersa.models.attentions import BUILT_IN
from tersa.models.build import new_network
from tersa.models.network_spec import MAX_SIDE, NetworkSpec
from tersa.models.networks.base import Network, carry_over, end_block, network_attention, own_attention, spec_of
from tersa.models.room import check_room
from tersa.models.sequence.spec import MAX_PIXEL_SIDE
from tersa.models.uniform import SIZES
from tersa.nn.fade_in import FadeIn
from tersa.nn.local_global import LocalGlobalAttention
from tersa.training.cluster import Cluster, Precision
from tersa.training.inputs import Batch, Fields
from tersa.training.recipe import CnnClassRecipe, CnnRecipe, Options, PixelRecipe
from tersa.training.trainable import Sample, Trainable, measure_batch_norms

SMALLEST_SIDE = 16
NARROW_SIDE = 32  # up to here a backbone's stride may pass its map's side, with the fault that `Depthwise` avoids
DETECTOR_SIDE, DETECTOR_MULTIPLE = 320, 32  # twice the side for UniForm, whose largest map is half as fine
PIXELS_PER_STEP = 2**15  # for the pixel transformer
PIXEL_BYTES, MAP_BYTES = 25_000, 12  # that its training holds per pixel, and per pair if its maps are not fused
FRESH_BOOST = 3  # new weights learn this much faster than pretrained ones
RCNN_BOOST = 0.2  # Mask R-CNN's heads have no normalisation, and diverge at the backbone's rate
GATE_BOOST = 5  # on top of a new weight's, or a short run would end with the block still shut out


class TrainableNetwork(Trainable[Network]):
    """`base` is a network with weights, or only the spec of one."""

    spec: NetworkSpec
    most_validations = 10

    def __init__(
        self, base: Network | NetworkSpec, recipe: CnnRecipe, spec: NetworkSpec, size: int, cluster: Cluster
    ) -> None:
        self.base, self.spec = base if isinstance(base, Network) else None, spec
        if recipe.freeze and (self.base is None or own_attention(self.base.spec) != own_attention(spec)):
            raise TersaError(f"This {spec.backbone} has no trained weights to freeze. Leave freeze out.")
        if not end_block(spec):
            recipe.refuse(["gate"], "no attention block is added")
        self.gate = recipe.gate
        self.may_not_export = spec.backbone not in SIZES or spec.attention not in {None, *BUILT_IN}
        pixels = math.prod(spec.preprocess.crop)
        usual = 8 if spec.detects else min(32, PIXELS_PER_STEP // pixels) if spec.mixing else 32
        batch = math.ceil(usual / cluster.size) * cluster.size
        rate = 3e-3 if self.base is None else 1e-3 if recipe.freeze or self.base.batch_norms() else 1e-4
        self.recipe = recipe.with_defaults(learning_rate=rate, batch=batch)
        if cluster.device.type == "cpu" and min(spec.preprocess.crop) <= NARROW_SIDE:
            self.recipe = self.recipe.with_defaults(precision="fp32")
        if spec.mixing:
            each = pixels * (PIXEL_BYTES + (MAP_BYTES * pixels if spec.mixing.attention == "reuse" else 0))
            check_room(each * self.recipe.batch / cluster.size, cluster.device, "A step", "Choose a smaller --batch.")
        elif min(self.recipe.batch, size) < 2 * cluster.size and not recipe.freeze:
            raise TersaError("BatchNorm needs two images per process in a step. Choose a larger batch, or add images.")
        self.freeze = bool(recipe.freeze)
        fewest, most = (3, 50) if self.base else (10, 300)
        self.epochs = recipe.epochs or min(max(round((300 if self.base else 1500) / size**0.5), fewest), most)

    def model(self, seed: int) -> tuple[Network, set[str]]:
        network = new_network(self.spec, seed)
        fresh = carry_over(self.base, network) if self.base else set()
        if self.gate is not None:
            nn.init.constant_(network.get_parameter("attention.gate"), self.gate)
        if self.freeze:
            for name, weight in network.backbone.named_parameters("backbone"):
                weight.requires_grad = name.startswith(network.classifier_names())
        return network, fresh

    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.spec.backbone, self.spec.preprocess.mean)).encode())
        for _, weight in sorted(self.base.state_dict().items()) if self.base else ():
            digest.update(weight.contiguous().numpy().tobytes())
        return digest.hexdigest()

    def frozen_part(self, model: Network, pixels: Tensor) -> Fields:
        return model.features(pixels)

    def maps(self, model: Network, batch: Batch) -> list[Tensor]:
        if self.freeze:
            model.backbone.eval()  # its BatchNorm is frozen too
        if isinstance(batch, Tensor):
            return model.features(batch)
        return [x.contiguous(memory_format=torch.channels_last) for x in batch if x is not None]

    def logits(self, model: Network, batch: Batch) -> Tensor:
        return model.finish(self.maps(model, batch))

    def rate_multiple(self, model: Network, name: str, fresh: bool) -> float:
        in_rcnn = self.spec.head == "mask-rcnn" and name.startswith(("pyramid.", "heads."))
        return (FRESH_BOOST if fresh else 1) * (
            GATE_BOOST if name == "attention.gate" else RCNN_BOOST if in_rcnn else 1
        )

    def update_batch_norm(
        self, model: Network, sample: Sample, size: int, cluster: Cluster, precision: Precision
    ) -> None:
        if not self.freeze:
            run = partial(self.maps if model.spec.detects else self.logits, model)
            measure_batch_norms(model.batch_norms(), run, sample, size, self.recipe.batch, cluster, precision)

    def figures(self, model: Network) -> dict[str, float]:
        if not isinstance(model.attention, FadeIn):
            return {}
        block = model.attention.block
        alphas = block.alphas() if isinstance(block, LocalGlobalAttention) else {}
        return {f"alpha_{side}": a for side, a in alphas.items()} | {"gate": model.attention.gate.abs().mean().item()}

    def described(self) -> dict[str, Any]:
        fields = self.spec.model_dump(include={"backbone", "attention", "head", "masks"})
        fields |= self.spec.mixing.model_dump() if self.spec.mixing else {}
        return {"network": fields | {"input": list(self.spec.preprocess.crop), "pretrained": self.base is not None}}


def _classifier_spec(base: NetworkSpec, recipe: CnnRecipe, classes: tuple[str, ...]) -> NetworkSpec:
    preprocess = base.preprocess.at_size(_side(recipe.image_size)) if recipe.image_size else base.preprocess
    common: dict[str, Any] = {
        "preprocess": preprocess.to_train(recipe.pixel_range),
        "labels": classes,
        "task": "classify",
    }
    if base.mixing and isinstance(recipe, PixelRecipe):
        if max(preprocess.crop) > MAX_PIXEL_SIDE:
            raise TersaError(
                f"{base.backbone} reads {MAX_PIXEL_SIDE} pixels a side at most. Choose a smaller --image-size."
            )
        return NetworkSpec(backbone=base.backbone, mixing=recipe.mixing(base.mixing), **common)
    return NetworkSpec(backbone=base.backbone, attention=_attention(base, recipe), **common)


def detector_spec(
    base: NetworkSpec, recipe: CnnRecipe, classes: tuple[str, ...], sizes: Sequence[tuple[int, int]], masks: bool
) -> NetworkSpec:
    """The input has the shape of the typical picture, and `image_size` is its longer side."""
    usual = max(base.preprocess.crop) if base.detects else DETECTOR_SIDE * (2 if base.backbone in SIZES else 1)
    longer, aspect = _side(recipe.image_size or usual), float(np.median([width / height for width, height in sizes]))
    shorter = min(max(round(longer * min(aspect, 1 / aspect) / DETECTOR_MULTIPLE), 1) * DETECTOR_MULTIPLE, longer)
    crop = (longer, longer) if aspect == 1 else (shorter, longer) if aspect > 1 else (longer, shorter)
    preprocess = base.preprocess.to_train(recipe.pixel_range)
    return NetworkSpec(
        backbone=base.backbone,
        attention=_attention(base, recipe),
        head=recipe.head or "fcos",
        masks=masks,
        preprocess=preprocess.updated(
            resize=crop, crop=crop, interpolation="bilinear", antialias=True, keep_shape=False, letterbox=False
        ),
        labels=classes,
    )


def _attention(base: NetworkSpec, recipe: CnnRecipe) -> str | None:
    return network_attention(recipe.attention or base.attention, base.backbone)


def _side(side: int) -> int:
    if not SMALLEST_SIDE <= side <= MAX_SIDE:
        raise TersaError(f"image-size must be from {SMALLEST_SIDE} to {MAX_SIDE}, not {side}.")
    return side


def network_classifier(
    kind: NetworkKind, options: Options, examples: Examples[Any], cluster: Cluster
) -> TrainableNetwork:
    """Prepares a network to learn the classes of these examples."""
    base = kind.to_train(options.pretrained)
    old = spec_of(base)
    recipe = (PixelRecipe if old.mixing else CnnClassRecipe).of(options, old.backbone)
    return TrainableNetwork(base, recipe, _classifier_spec(old, recipe, examples.classes), len(examples.train), cluster)
