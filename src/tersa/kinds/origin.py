"""Describes the original, so that a later job can find it and tell whether it has changed."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from tersa.adapt.source import Original
from tersa.deploy.folder import Origin
from tersa.kinds.base import Given, Kind
from tersa.models.network_spec import SCORE
from tersa.options import public_name

PROBES, SUMS = 2, 16  # pictures, and the numbers that are kept of each one's output
ROUNDING = 2e-4  # relative; another CPU or library rounds float32 to about 1e-6


def origin_of(kind: Kind, original: Original) -> Origin:
    """Describes the original by its name, its weights' checksum and its outputs on fixed pixels."""
    given = kind.given
    return Origin(
        name=kind.name,
        place=_place(given),
        weights=None if given.weights is None else public_name(given.weights),
        classes=given.classes is not None,
        image_size=given.image_size,
        output_name=given.output_name,
        scores=given.scores,
        reduced_decoding=original.spec.preprocess.reduced_decoding,
        sha256=kind.checksum() or _checksum(original),
        probe=_probe(original),
    )


def same_outputs(probe: Sequence[float], other: Sequence[float]) -> bool:
    """Whether two probes are of one model. It allows for the rounding of other machines and libraries."""
    return len(probe) == len(other) and np.allclose(probe, other, rtol=0, atol=ROUNDING * np.abs(probe).max())


def _place(given: Given) -> Literal["hub", "folder", "file", "memory"]:
    if not given.named:
        return "memory"
    return "hub" if given.hub_name else "file" if Path(given.model).is_file() else "folder"


def _checksum(original: Original) -> str:
    """Whatever the weights' names and order."""
    weights = (one for one in original.module.state_dict().values() if isinstance(one, torch.Tensor))
    floats = (one.float().contiguous().numpy() for one in weights if one.is_floating_point())
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(one.tobytes()).digest() for one in floats))).hexdigest()


def _probe(original: Original) -> list[float]:
    """The pictures are rings of rising frequency, in whole numbers, which every machine draws alike."""
    preprocess = original.spec.preprocess
    picture, row, column, layer = np.indices((PROBES, *preprocess.crop, preprocess.layers))
    rings = (row**2 + (column + 40 * layer) ** 2) // (1 + 40 * picture) % 256
    found = original(torch.from_numpy(preprocess.normalize(rings.astype(np.uint8))))
    outputs = (found[..., SCORE] if original.spec.detects else found.flatten(1)).numpy()  # like boxes may swap places
    return np.concatenate([np.bincount(np.arange(len(one)) % SUMS, one) for one in outputs]).tolist()
