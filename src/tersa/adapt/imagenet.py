"""ImageNet's usual preprocessing, and its class names from the tables that timm ships."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from tersa.models.preprocess import Preprocess


@cache
def imagenet_classes() -> dict[str, str]:
    """The 1,000 descriptions by WordNet id, in the order of the usual class indices."""
    from timm.data import ImageNetInfo  # which imports torch, so only when it is needed

    info = ImageNetInfo("imagenet-1k")
    return {name: info.label_name_to_description(name) for name in info.label_names()}


def default_labels(classes: int) -> tuple[str, ...]:
    """Names for a classifier that has none of its own."""
    return tuple(imagenet_classes().values() if classes == 1000 else map(str, range(classes)))


def in_order(names: Mapping[Any, object]) -> tuple[str, ...]:
    """Sorts a table of classes by their numbers, which may count from 1."""
    numbers = sorted((key for key in names if str(key).isdecimal()), key=int)
    return tuple(str(names[number]) for number in numbers)


def usual_preprocessing(side: int = 224, channels: int = 3) -> Preprocess:
    """Returns the preprocessing of torchvision's ImageNet models."""
    return Preprocess(
        resize=side * 8 // 7,
        crop=(side, side),
        interpolation="bilinear",
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        crop_rounding="nearest",
        transparency="ignored",
    ).with_channels(channels)
