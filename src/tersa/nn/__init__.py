"""The mechanisms. They need only torch."""

from tersa.nn.reducers.base import Reduced, Reducer, Site, Tokens

__all__ = ["Reduced", "Reducer", "Site", "Tokens"]
