"""The detectors that `tersa train` makes."""

from typing import Any

from torch import nn

from tersa.adapt.detectors.base import detector_spec
from tersa.adapt.source import Original
from tersa.adapt.usage import Usage
from tersa.errors import more_than_boxes
from tersa.models.build import new_network
from tersa.models.free_size import Sides
from tersa.models.networks.base import Network, carry_over
from tersa.models.networks.detectors import Detector


def claims(module: nn.Module) -> bool:
    """Whether it is one."""
    return isinstance(module, Detector)


def describe(module: Any, usage: Usage) -> Original:
    """It gives the rows already."""
    if module.spec.masks:
        raise more_than_boxes("This Mask R-CNN")
    preprocess = usage.applied(module.preprocess)
    spec = detector_spec(module, preprocess, module.labels, module.spec.min_score)
    return Original(library="tersa", module=at_size(module, preprocess.crop), spec=spec)


def at_size(module: Any, size: Sides) -> Network:
    """The same weights, with the anchors of another size."""
    if size == module.preprocess.crop:
        return module
    preprocess = module.preprocess.updated(resize=size, crop=size)
    carry_over(module, network := new_network(module.spec.model_copy(update={"preprocess": preprocess})))
    return network
