"""Compressed-sensing attention (arXiv 2507.02957): Φ mixes the keys into a few rows, and a decoder cleans up."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from tersa.errors import TersaError
from tersa.nn.csat.decoders import Decoder, Ista, Lista
from tersa.nn.csat.means import Clusters, Segments
from tersa.nn.csat.phi import Latest, Phi
from tersa.nn.csat.random import Gaussian, Hadamard, Rademacher

Part = TypeVar("Part")

PHIS: dict[str, type[Phi]] = {
    "gaussian": Gaussian,
    "rademacher": Rademacher,
    "hadamard": Hadamard,
    "segments": Segments,
    "clusters": Clusters,
    "latest": Latest,
}
DECODERS: dict[str, Callable[..., Decoder] | None] = {"lista": Lista, "ista": Ista, "none": None}


def find_part(kind: str, parts: Mapping[str, Part], name: str) -> Part:
    """Returns the Φ or the decoder of this name."""
    if name not in parts:
        raise TersaError(f"There is no {kind} named {name!r}. Choose one of: {', '.join(parts)}.")
    return parts[name]
