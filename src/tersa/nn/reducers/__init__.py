"""Token reducers, by name."""

from tersa.errors import TersaError
from tersa.nn.reducers.base import Reducer
from tersa.nn.reducers.evit import EViT
from tersa.nn.reducers.tome import ToMe
from tersa.nn.reducers.topk import TopK
from tersa.nn.reducers.ward import Ward

REDUCERS: dict[str, type[Reducer]] = {"ward": Ward, "tome": ToMe, "evit": EViT, "topk": TopK}


def find_reducer(name: str) -> type[Reducer]:
    if name not in REDUCERS:
        raise TersaError(f"There is no reducer named {name!r}. Choose one of: {', '.join(REDUCERS)}.")
    return REDUCERS[name]
