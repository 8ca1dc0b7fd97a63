"""`--weights`: a lone checkpoint, with the name of its architecture. This is the one place that opens a pickle."""

import argparse
import copy
import os
import pickle
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from tersa.adapt.source import STATE_IT, UNSTATED, Weights
from tersa.errors import TersaError, first_line

WRAPPERS = re.compile(r"^(module\.)+|_orig_mod\.")  # of DataParallel and torch.compile
NUMBERS = [type(np.dtype(kind)) for kind in (np.float16, np.float32, np.float64, np.int32, np.int64, np.bool_)]
NUMPY_SCALAR = np.float64().__reduce__()[0]
# Settings and scores that training scripts save beside the weights. They are plain data.
PLAIN_DATA: list[Any] = [
    *(argparse.Namespace, (dict, "builtins.dict"), np.dtype, *NUMBERS),
    *((NUMPY_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((PurePath, f"pathlib.{local}{system}Path") for local in ("", "_local.") for system in ("Posix", "Windows")),
]
UNUSED = "num_batches_tracked"
# Words in the name of a tensor that only training reads: of any shape, and of a vector at most.
TRAINING_PARTS = {"loss", "losses", "criterion", "crit", "metric", "metrics", "aux", "aux1", "aux2", "auxlogits"}
TRAINING_FIGURES = {"acc", "accuracy", "f1", "auc", "auroc", "score", "scores", "best", "epoch", "step", "steps"}
LOSS_WEIGHTS = "class_weight", "class_weights", "pos_weight"
MAX_NESTING = 3


@dataclass
class Checkpoint:
    weights: Weights
    arguments: dict[str, Any] = field(default_factory=dict)  # of the script that trained it
    notes: list[str] = field(default_factory=list)  # what was left out or assumed, once it has been loaded

    def assume_preprocessing_of(self, name: str) -> None:
        self.notes.append(f"The checkpoint {UNSTATED}, so that of {name} is assumed. {STATE_IT}")

    def check_fit(self, missing: Iterable[str], extra: Weights, misshapen: Iterable[tuple[str, Any, Any]]) -> None:
        harmless = {name for name, tensor in extra.items() if _only_trains(name, tensor)}
        problems = [f"lacks {names}" for names in [_some(missing)] if names]
        problems += [f"has {names}, which the model has not" for names in [_some(extra.keys() - harmless)] if names]
        problems += [f"has {name} of shape {tuple(found)}, not {tuple(own)}" for name, found, own in [*misshapen][:1]]
        if problems:
            raise TersaError(
                f"The file of --weights {'; and it '.join(problems)}. Name the architecture that was trained, with its "
                "--image-size or, if you changed it, pass the module in Python."
            )
        if names := _some(harmless):
            self.notes.append(f"These parts of the checkpoint serve only training, and are left out: {names}.")


def _some(names: Iterable[str]) -> str:
    names = sorted(name for name in names if not name.endswith(UNUSED))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _only_trains(name: str, tensor: Tensor) -> bool:
    """Anything else, such as a temperature or a mean to subtract, may change the answers."""
    words, is_counter = set(re.split(r"[._]", name.lower())), tensor.numel() == 1 and not tensor.is_floating_point()
    is_figure = tensor.ndim <= 1 and bool(words & TRAINING_FIGURES or name.endswith(LOSS_WEIGHTS))
    return is_counter or is_figure or bool(words & TRAINING_PARTS)


def read_checkpoint(given: str | os.PathLike[str]) -> Checkpoint:
    """FILE or, for a checkpoint with several sets of weights, FILE:KEY."""
    path, key = Path(given), ""
    if not path.exists() and (stem := str(given).rpartition(":"))[0] and Path(stem[0]).is_file():
        path, key = Path(stem[0]), stem[2]
    if not path.is_file():
        raise TersaError(f"{path} is not a file. After --weights, give a .safetensors, .pth, .bin or .ckpt file.")
    content = _content(path)
    found = _weight_sets(content)
    if key not in found and (key or len(found) != 1):
        names = " and ".join(map(repr, found))
        raise TersaError(
            f"{path} holds the weights {names}. Choose one, as in --weights {path}:{next(iter(found))}."
            if found
            else f"{path} holds no weights by name. Save the model's state_dict()."
        )
    weights = found[key] if key in found else next(iter(found.values()))
    saved = content.get("args")
    arguments = vars(saved) if isinstance(saved, argparse.Namespace) else saved
    plain = {WRAPPERS.sub("", name): tensor for name, tensor in weights.items()}
    return Checkpoint(plain, dict(arguments) if isinstance(arguments, Mapping) else {})


def _content(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(PLAIN_DATA):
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
    """Removes the prefix under which a training module held the model, such as `model.` or `net.`."""
    wanted = set(wanted)
    prefixes = {"", *(name[: dot.end()] for name in weights for dot in list(re.finditer(r"\.", name))[:MAX_NESTING])}
    best = max(sorted(prefixes, key=len), key=lambda prefix: sum(prefix + name in weights for name in wanted))
    return {name.removeprefix(best): tensor for name, tensor in weights.items()}


def loaded(module: nn.Module, checkpoint: Checkpoint) -> nn.Module:
    """A copy of the module with exactly these weights."""
    module = copy.deepcopy(module)
    own = module.state_dict()
    weights, derived = aligned(checkpoint.weights, own), dict(module.named_buffers()).keys() - own.keys()
    checkpoint.check_fit(
        missing=[name for name in own if name not in weights],
        extra={name: x for name, x in weights.items() if name not in own and name not in derived},
        misshapen=[
            (name, weights[name].shape, like.shape)
            for name, like in own.items()
            if weights.get(name, like).shape != like.shape
        ],
    )
    module.load_state_dict(weights, strict=False)
    return module.eval()


def rows_of(weights: Weights, layer: str, axis: int = 0) -> int | None:
    """The outputs of the layer whose name ends so or, along axis 1, its inputs."""
    names = sorted((name for name in weights if f".{name}".endswith(f".{layer}.weight")), key=len)
    return weights[names[0]].shape[axis] if names and weights[names[0]].ndim > axis else None
