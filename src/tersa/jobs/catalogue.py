"""What Tersa can work with."""

from tersa.adapt.source import FAMILIES
from tersa.jobs.bench_layers import LAYERS
from tersa.models.uniform import SIZES
from tersa.nn.reducers import all_reducers


def catalogue() -> dict[str, dict[str, str]]:
    """Names and descriptions, by kind of part."""
    uniform = {name: f"UniForm, of widths {size.widths}; not pretrained" for name, size in SIZES.items()}
    return {
        "models": FAMILIES | {"timm CNNs": "Any, for all jobs but speedup"} | uniform,
        "layers": {name: layer.description for name, layer in LAYERS.items()},
        "reducers": {name: (reducer.__doc__ or "").partition("\n")[0] for name, reducer in all_reducers().items()},
    }
