"""Token reducers, by name."""

from functools import cache
from importlib.metadata import entry_points

from tersa.errors import TersaError, first_line
from tersa.nn.reducers.ats import ATS
from tersa.nn.reducers.base import Reducer
from tersa.nn.reducers.dpcknn import DpcKnn
from tersa.nn.reducers.dynamicvit import DynamicViT
from tersa.nn.reducers.evit import EViT
from tersa.nn.reducers.patchmerger import PatchMerger
from tersa.nn.reducers.peaks import Peaks
from tersa.nn.reducers.sit import SiT
from tersa.nn.reducers.tome import ToMe
from tersa.nn.reducers.topk import TopK
from tersa.nn.reducers.ward import Ward

REDUCERS: dict[str, type[Reducer]] = {
    "peaks": Peaks,
    "ward": Ward,
    "tome": ToMe,
    "evit": EViT,
    "topk": TopK,
    "ats": ATS,
    "dpcknn": DpcKnn,
    "dynamicvit": DynamicViT,
    "patchmerger": PatchMerger,
    "sit": SiT,
}
BUILT_IN = frozenset(REDUCERS)


def register_reducer(name: str, reducer: type[Reducer]) -> None:
    """Makes a subclass of `tersa.nn.Reducer` known to every job, under `name`."""
    if not (isinstance(reducer, type) and issubclass(reducer, Reducer)):
        raise TersaError(f"The reducer {name!r} must be a subclass of tersa.nn.Reducer, not {reducer!r}.")
    if name in BUILT_IN:
        raise TersaError(f"{name!r} is one of Tersa's own reducers, and saved models rely on it. Choose another name.")
    REDUCERS[name] = reducer


def all_reducers() -> dict[str, type[Reducer]]:
    """Returns every reducer by name, those of installed packages too."""
    _register_installed()
    return REDUCERS


def find_reducer(name: str) -> type[Reducer]:
    """Returns the reducer of this name."""
    if name not in REDUCERS and name not in all_reducers():
        raise TersaError(
            f"There is no reducer named {name!r}. Choose one of: {', '.join(REDUCERS)}; or register your own first."
        )
    return REDUCERS[name]


@cache
def _register_installed() -> None:
    for entry in entry_points(group="tersa.reducers"):
        try:
            register_reducer(entry.name, entry.load())
        except (ImportError, AttributeError) as error:
            raise TersaError(f"The reducer {entry.value} does not load: {first_line(error)}. Reinstall it.") from error
