"""The forms of the original in half precision. A model for a GPU has to beat the fastest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tersa.adapt.source import FunctionModule, Original, sharing_weights
from tersa.errors import TersaError, first_line
from tersa.models.build import AnyModel
from tersa.models.cascade import Whole
from tersa.models.devices import TorchRun
from tersa.models.low_precision import halved, join_projections
from tersa.models.spec import Run
from tersa.models.vit import ViT
from tersa.progress import notice
from tersa.targets.cuda import compilation
from tersa.targets.cuda.graphs import Recorder, inferring

WARM_UPS = 3  # in which `reduce-overhead` compiles, warms up and records


class _Replayed(TorchRun):
    """It is timed as a bare CUDA graph, which pays for no copy."""

    def bound_to(self, pixels: Tensor) -> Callable[[], object]:
        return Recorder(self.device)(partial(self.forward, pixels))


def half_forms(original: Original, own: AnyModel | None, pixels: np.ndarray, device: torch.device) -> dict[str, Run]:
    """By their descriptions. `own` is the same function as a model of ours. Each is compiled for just these pixels."""
    module = FunctionModule(sharing_weights(original.module), original.forward).eval().to(device, torch.float16)
    module.to(memory_format=torch.channels_last)
    fused: Any = torch.compile(module, dynamic=False, backend=compilation.BACKEND, mode=_mode(device))
    forms = dict[str, Run]()
    for words, forward in {"in float16": module, "compiled and in float16": fused}.items():
        run = TorchRun(partial(compilation.compiling, forward), device, torch.float16)
        try:
            for _ in range(WARM_UPS):
                run(pixels)
            forms[f"in {original.library}, {words}"] = run
        except (RuntimeError, TersaError) as error:  # the model's own code may allow neither
            notice(f"The original does not run {words}: {first_line(error)}", always=True)
    if own is not None:
        forms["as Tersa's own model, compiled and in float16"] = _in_one_graph(own, device)
    if not forms:
        raise TersaError("The original does not run in float16, so there is nothing to time it against on a GPU.")
    return forms


def _mode(device: torch.device) -> str | None:
    return "reduce-overhead" if device.type == "cuda" else None


def _in_one_graph(own: AnyModel, device: torch.device) -> Run:
    def forward(pixels: Tensor) -> Tensor:
        with inferring(pixels):
            return compilation.compiling(fused, pixels)[0]

    model = halved(sharing_weights(own)).to(device)
    stage = Whole(join_projections(model) if isinstance(model, ViT) else model).eval()
    stage.to(memory_format=torch.channels_last)
    fused = torch.compile(stage, dynamic=False, backend=compilation.BACKEND)
    return _Replayed(forward, device, torch.float16)
