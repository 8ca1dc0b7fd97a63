"""The one door for MODEL. A job resolves it once, and then asks the `Kind` that comes back."""

from pkgutil import resolve_name
from typing import Any

from tersa.adapt.hub import without_prefix
from tersa.kinds.base import Given, Kind, Model
from tersa.models.preprocess import Preprocess
from tersa.tasks import check_task

# The first to claim a model gets it. Each is imported only if it is reached, so a saved folder runs without torch.
KINDS = {
    "compiled": "tersa.kinds.compiled:Compiled",
    "onnx": "tersa.kinds.onnx_file:OnnxKind",
    "network": "tersa.kinds.network:NetworkKind",
    "language": "tersa.kinds.language:Language",
    "vit": "tersa.kinds.vit:ViTKind",
}
MODEL_OPTIONS = "task", "weights", "classes", "image_size", "mean", "std"


def model_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Picks the options for `resolve` from a job's arguments."""
    check_task(arguments["task"])
    return {name: arguments[name] for name in MODEL_OPTIONS}


def resolve(
    model: Model,
    preprocess: Preprocess | None = None,
    *,
    for_inference: bool = False,
    default: str = "vit",
    **options: Any,
) -> Kind:
    """Loads no weights. A model that no kind claims goes to the `default`, which opens it or says what is wrong.

    A saved folder stands for its fast model if it is `for_inference`, and otherwise for its weights.
    `options` are the other fields of `Given`.
    """
    given = Given(without_prefix(model) if isinstance(model, str) else model, preprocess, for_inference, **options)
    for kind in map(resolve_name, KINDS.values()):
        if kind.claims(given):
            return kind(given)
    return resolve_name(KINDS[default])(given)
