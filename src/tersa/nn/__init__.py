"""The mechanisms. They need only torch."""

from tersa.nn.csat.layer import CompressedSensingAttention
from tersa.nn.fade_in import FadeIn
from tersa.nn.local_global import LocalGlobalAttention
from tersa.nn.reducers.base import Reduced, Reducer, Site, Tokens
from tersa.nn.reuse import ReuseAttention

__all__ = [
    "CompressedSensingAttention",
    "FadeIn",
    "LocalGlobalAttention",
    "Reduced",
    "Reducer",
    "ReuseAttention",
    "Site",
    "Tokens",
]
