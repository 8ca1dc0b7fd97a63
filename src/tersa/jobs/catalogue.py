"""What Tersa can work with."""

from tersa.adapt.source import FAMILIES
from tersa.nn.reducers import all_reducers


def catalogue() -> dict[str, dict[str, str]]:
    """Names and descriptions, by kind of part."""
    return {
        "models": FAMILIES,
        "reducers": {name: (reducer.__doc__ or "").partition("\n")[0] for name, reducer in all_reducers().items()},
    }
