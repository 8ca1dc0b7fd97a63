"""open_clip's models and their vision towers, which Tersa takes as live modules."""

from typing import Any

from tersa.adapt.processors import IRREPRODUCIBLE, pair
from tersa.adapt.usage import Usage
from tersa.errors import TersaError
from tersa.models.preprocess import Preprocess


def is_tower(module: Any) -> bool:
    """Whether it is a vision tower of open_clip."""
    return hasattr(module, "preprocess_cfg")


def is_pair(module: Any) -> bool:
    """Whether it holds a vision tower and a text tower."""
    return hasattr(module, "encode_image") and is_tower(getattr(module, "visual", None))


def own_preprocessing(tower: Any, usage: Usage) -> tuple[Preprocess, None, tuple[str, ...]]:
    """Reads the preprocessing that the tower states."""
    stated = tower.preprocess_cfg
    (height, width), squashes = pair(stated["size"]), stated["resize_mode"] == "squash"
    if stated["resize_mode"] == "longest" and not (usage.resize or usage.letterbox):
        raise TersaError(IRREPRODUCIBLE)
    preprocess = Preprocess(
        resize=(height, width) if squashes or height != width else height,
        keep_shape=not squashes and height != width,
        crop=(height, width),
        interpolation="bilinear" if stated["interpolation"] == "bilinear" else "bicubic",
        mean=stated["mean"],
        std=stated["std"],
        crop_rounding="nearest",
        transparency="black",  # it resizes before it converts to RGB, which blackens what is transparent
    )
    return usage.applied(preprocess), None, ()
