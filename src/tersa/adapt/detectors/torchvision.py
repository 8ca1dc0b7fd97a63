"""torchvision's detectors. Each resizes and normalises its pictures itself, which becomes Tersa's preprocessing."""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from tersa.adapt.any_module import tried
from tersa.adapt.checkpoints import Checkpoint, aligned, loaded
from tersa.adapt.class_lists import BACKGROUND
from tersa.adapt.detectors.base import detector_spec
from tersa.adapt.imagenet import default_labels
from tersa.adapt.importer import probe_pixels
from tersa.adapt.source import Original, sharing_weights
from tersa.adapt.usage import Usage
from tersa.errors import more_than_boxes
from tersa.models.free_size import FreeSize
from tersa.models.network_spec import DETECTIONS
from tersa.models.networks.static import one_stage_rows, two_stage_rows
from tersa.models.preprocess import Preprocess

FAMILIES = detection.FasterRCNN, detection.RetinaNet, detection.FCOS, detection.ssd.SSD
COCO = tuple(detection.FasterRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"])
ASSUMED = "The classes are assumed to be COCO's. For others, pass --classes."
# The published files have names from before these layers were wrapped.
OLD_NAMES = "rpn.head.conv.", "inner_blocks.", "layer_blocks.", "_head.conv."


def is_name(name: str) -> bool:
    """Whether it names one, as in torchvision/fcos_resnet50_fpn."""
    return name.startswith("torchvision/") and name.partition("/")[2] in models.list_models(detection)


def claims(module: nn.Module) -> bool:
    """Whether it is one."""
    return isinstance(module, FAMILIES)


def built(name: str, checkpoint: Checkpoint) -> nn.Module:
    """Builds one for as many classes as the checkpoint has."""

    def blank(classes: int) -> nn.Module:
        return models.get_model(name, weights_backbone=None, num_classes=classes)

    _refuse_other_heads(module := blank(len(COCO)))
    own = module.state_dict()
    weights = checkpoint.weights = _renamed(aligned(checkpoint.weights, own), own)
    ratios = (len(weights[key]) / len(x) for key, x in own.items() if x.ndim and key in weights)
    ratio = next((ratio for ratio in ratios if ratio != 1), 1)
    return loaded(module if ratio == 1 else blank(max(round(ratio * len(COCO)), 1)), checkpoint)


def _renamed(weights: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each such layer keeps its place among the others."""
    for part in OLD_NAMES:
        old, new = (
            [key for key in one if part in key and key not in other] for one, other in [(weights, own), (own, weights)]
        )
        if len(old) == len(new):
            names = dict(zip(sorted(old), sorted(new), strict=True))
            weights = {names.get(key, key): x for key, x in weights.items()}
    return weights


class _OnlyPadding(GeneralizedRCNNTransform):
    """For pixels that are resized and normalised already."""

    def normalize(self, image: Tensor) -> Tensor:
        return image

    def resize(self, image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
        return image, target


def describe(module: Any, usage: Usage) -> Original:
    """The user's module stays as it is."""
    _refuse_other_heads(module)
    own, detector = module.transform, sharing_weights(module).eval()
    detector.transform = _OnlyPadding(own.min_size, own.max_size, [], [], own.size_divisible).eval()
    labels = _labels(module)
    spec = detector_spec(module, usage.applied(_preprocessing(own)), labels)
    tried(detector, _forward, probe_pixels(spec.preprocess)[:1])
    notes = (ASSUMED,) * (labels == COCO and usage.classes is None)
    return Original(library="torchvision", module=detector, spec=spec, forward=_forward, notes=notes)


def _refuse_other_heads(module: nn.Module) -> None:
    if (heads := getattr(module, "roi_heads", None)) and (heads.has_mask() or heads.has_keypoint()):
        raise more_than_boxes(type(module).__name__)


def _preprocessing(transform: Any) -> Preprocess:
    colours = {"mean": tuple(transform.image_mean), "std": tuple(transform.image_std), "transparency": "ignored"}
    if transform.fixed_size:
        sizes: dict[str, Any] = dict.fromkeys(["resize", "crop"], transform.fixed_size[::-1])
    else:
        side, free = transform.min_size[-1], FreeSize(rounding="down", longest=transform.max_size)
        sizes = {"resize": side, "crop": free.resized(side, side, side), "free_size": free}
    return Preprocess.model_validate(sizes | colours | {"interpolation": "bilinear", "antialias": False})


def _labels(module: Any) -> tuple[str, ...]:
    """Faster R-CNN and SSD never give their first class."""
    if isinstance(module, detection.FasterRCNN):
        count = module.roi_heads.box_predictor.cls_score.out_features
    else:
        head = module.head.classification_head
        count = head.num_columns if isinstance(module, detection.ssd.SSD) else head.num_classes
    if count == len(COCO):
        return COCO
    numbers = default_labels(count)
    return numbers if isinstance(module, detection.RetinaNet | detection.FCOS) else (BACKGROUND, *numbers[1:])


def _forward(module: Any, pixels: Tensor) -> Tensor:
    """Its own code gives the boxes, but does not export."""
    if not torch.compiler.is_exporting():
        return torch.stack([_rows(found) for found in module(list(pixels))])
    stride, size = module.transform.size_divisible, tuple(pixels.shape[2:])
    frames = detection.image_list.ImageList(F.pad(pixels, (0, -size[1] % stride, 0, -size[0] % stride)), [size])
    maps = module.backbone(frames.tensors)
    maps = OrderedDict({"0": maps}) if isinstance(maps, Tensor) else maps
    return (two_stage_rows if isinstance(module, detection.FasterRCNN) else one_stage_rows)(module, frames, maps)


def _rows(found: dict[str, Tensor]) -> Tensor:
    rows = torch.cat([found["boxes"], found["scores"][:, None], found["labels"][:, None]], 1)[:DETECTIONS]
    return F.pad(rows, (0, 0, 0, DETECTIONS - len(rows)))
