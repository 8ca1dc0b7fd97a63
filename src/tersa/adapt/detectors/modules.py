"""Finds the reader of a detector that is a module."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from tersa.adapt.detectors import detr, own, rows, torchvision
from tersa.adapt.source import Original
from tersa.adapt.usage import Usage
from tersa.models.free_size import Sides

READERS: tuple[Any, ...] = own, detr, torchvision  # each has `claims` and `describe`


def is_detector(module: nn.Module) -> bool:
    """Whether it is of one of these families."""
    return any(reader.claims(module) for reader in READERS)


def names_a_detector(name: str, config: Mapping[str, Any]) -> bool:
    """The same, before it is loaded."""
    return torchvision.is_name(name) or any(map(detr.is_name, config.get("architectures") or []))


def describe_detector(module: nn.Module, usage: Usage) -> Original | None:
    """It is None for any other model, unless the user says that it gives rows of boxes."""
    if reader := next((reader for reader in READERS if reader.claims(module)), None):
        return reader.describe(module, usage)
    return rows.describe(module, usage) if usage.task == "detect" else None


def for_size(original: Original, size: Sides) -> Original:
    """Tersa's own detectors are built for one size. Any other model stays as it is."""
    return replace(original, module=own.at_size(original.module, size)) if own.claims(original.module) else original
