"""The one check that a model's outputs are numbers. Nothing here needs torch."""

import math
from typing import Any

from tersa.errors import TersaError


def is_finite(outputs: Any) -> bool:
    """Of an array, or a tensor on any device."""
    return bool((abs(outputs) < math.inf).all())


def check_finite(outputs: Any, whose: str = "The model's output") -> None:
    if not is_finite(outputs):
        raise TersaError(
            f"{whose} is not finite (NaN or infinity). Its weights are damaged, or they overflow: check the training "
            "that made them, or take an earlier checkpoint."
        )
