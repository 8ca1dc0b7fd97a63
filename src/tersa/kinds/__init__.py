"""The one door for MODEL. A job resolves it once, and then asks the `Kind` that comes back."""

import inspect
from pkgutil import resolve_name
from typing import Any

from tersa.adapt.hub import without_prefix
from tersa.adapt.usage import Usage
from tersa.kinds.base import Given, Kind, Model
from tersa.models.preprocess import Preprocess
from tersa.options import Function, with_keywords
from tersa.tasks import check_task

# The first to claim a model gets it. Each is imported only if it is reached, so a saved folder runs without torch.
KINDS = {
    "compiled": "tersa.kinds.compiled:Compiled",
    "onnx": "tersa.kinds.onnx_file:OnnxKind",
    "network": "tersa.kinds.network:NetworkKind",
    "language": "tersa.kinds.language:Language",
    "vit": "tersa.kinds.vit:ViTKind",
}


def takes_model_options(job: Function) -> Function:
    """Shows the fields of `Usage` in the signature of a job that takes them as `**described`."""
    return with_keywords(job, inspect.signature(Usage).parameters.values())


def resolve(
    model: Model,
    preprocess: Preprocess | None = None,
    *,
    default: str = "vit",
    **options: Any,
) -> Kind:
    """Loads no weights. A model that no kind claims goes to the `default`, which opens it or says what is wrong.

    A saved folder stands for its fast model if it is `for_inference`, and otherwise for its weights.
    `options` are the other fields of `Given`.
    """
    given = Given(without_prefix(model) if isinstance(model, str) else model, preprocess=preprocess, **options)
    check_task(given.task)
    for kind in map(resolve_name, KINDS.values()):
        if kind.claims(given):
            return kind(given)
    return resolve_name(KINDS[default])(given)
