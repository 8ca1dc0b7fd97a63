"""The mechanisms. They need only torch."""

from tersa.nn.fade_in import FadeIn
from tersa.nn.local_global import LocalGlobalAttention
from tersa.nn.reducers.base import Reduced, Reducer, Site, Tokens
from tersa.nn.reuse import ReuseAttention

__all__ = ["FadeIn", "LocalGlobalAttention", "Reduced", "Reducer", "ReuseAttention", "Site", "Tokens"]
