"""`--weights`: a lone checkpoint, with the name of its architecture. This is the one place that opens a pickle."""

import argparse
import copy
import os
import pickle
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from tersa.adapt.source import Weights
from tersa.errors import TersaError, first_line

WRAPPERS = re.compile(r"^(module\.)+|_orig_mod\.")  # of DataParallel and torch.compile
# Settings that training scripts save beside the weights. They are plain data.
HARMLESS: list[Any] = [argparse.Namespace, (dict, "builtins.dict")]
UNUSED = "num_batches_tracked"
MAX_NESTING = 3


def read_weights(given: str | os.PathLike[str]) -> Weights:
    """FILE or, for a checkpoint with several sets of weights, FILE:KEY."""
    path, key = Path(given), ""
    if not path.exists() and (stem := str(given).rpartition(":"))[0] and Path(stem[0]).is_file():
        path, key = Path(stem[0]), stem[2]
    if not path.is_file():
        raise TersaError(f"{path} is not a file. After --weights, give a .safetensors, .pth, .bin or .ckpt file.")
    found = _weight_sets(_content(path))
    if key not in found and (key or len(found) != 1):
        names = " and ".join(map(repr, found))
        raise TersaError(
            f"{path} holds the weights {names}. Choose one, as in --weights {path}:{next(iter(found))}."
            if found
            else f"{path} holds no weights by name. Save the model's state_dict()."
        )
    weights = found[key] if key in found else next(iter(found.values()))
    return {WRAPPERS.sub("", name): tensor for name, tensor in weights.items()}


def _content(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(HARMLESS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
        if code := re.search(r"GLOBAL (\S+)", str(error)):
            raise TersaError(
                f"{path} holds a Python object, {code[1]}, and opening that could run code. Save the weights alone, "
                "with torch.save(model.state_dict(), FILE)."
            ) from error
        raise TersaError(
            f"{path} is damaged, or is no checkpoint ({first_line(error)[:120]}). Save it again."
        ) from error


def _weight_sets(content: Any, key: str = "", depth: int = 0) -> dict[str, Weights]:
    """The mappings from names to tensors, by where they are. An optimiser's state has numbers for names."""
    if not isinstance(content, Mapping) or depth > MAX_NESTING or not all(isinstance(name, str) for name in content):
        return {}
    if any(isinstance(value, Tensor) and value.ndim > 1 for value in content.values()):
        return {key: {name: value for name, value in content.items() if isinstance(value, Tensor)}}
    inner = (_weight_sets(value, f"{key}.{name}".lstrip("."), depth + 1) for name, value in content.items())
    return {name: weights for sets in inner for name, weights in sets.items()}


def aligned(weights: Weights, wanted: Iterable[str]) -> Weights:
    """Without the prefix under which a training module held the model, such as `model.` or `net.`."""
    wanted = set(wanted)
    prefixes = {"", *(name[: dot.end()] for name in weights for dot in list(re.finditer(r"\.", name))[:MAX_NESTING])}
    best = max(sorted(prefixes, key=len), key=lambda prefix: sum(prefix + name in weights for name in wanted))
    return {name.removeprefix(best): tensor for name, tensor in weights.items()}


def loaded(module: nn.Module, weights: Weights) -> nn.Module:
    """A copy of the module with exactly these weights."""
    own = (module := copy.deepcopy(module)).state_dict()
    weights, derived = aligned(weights, own), dict(module.named_buffers()).keys() - own.keys()
    check_fit(
        missing=[name for name in own if name not in weights],
        extra=[name for name in weights if name not in own and name not in derived],
        misshapen=[
            (name, weights[name].shape, like.shape)
            for name, like in own.items()
            if weights.get(name, like).shape != like.shape
        ],
    )
    module.load_state_dict(weights, strict=False)
    return module.eval()


def check_fit(missing: Iterable[str], extra: Iterable[str], misshapen: Iterable[tuple[str, Any, Any]]) -> None:
    def some(names: Iterable[str]) -> str:
        names = sorted(name for name in names if not name.endswith(UNUSED))
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    problems = [f"lacks {names}" for names in [some(missing)] if names]
    problems += [f"has {names}, which the model has not" for names in [some(extra)] if names]
    problems += [f"has {name} of shape {tuple(found)}, not {tuple(own)}" for name, found, own in list(misshapen)[:1]]
    if problems:
        raise TersaError(
            f"The file of --weights {'; and it '.join(problems)}. Name the architecture that was trained, with its "
            "--image-size or, if you changed it, pass the module in Python."
        )


def rows_of(weights: Weights, layer: str, axis: int = 0) -> int | None:
    """The outputs of the layer whose name ends so or, along axis 1, its inputs."""
    names = sorted((name for name in weights if f".{name}".endswith(f".{layer}.weight")), key=len)
    return weights[names[0]].shape[axis] if names and weights[names[0]].ndim > axis else None
