"""`tersa.load`: a saved folder as a module."""

import os
from pathlib import Path
from typing import Literal

import safetensors.torch
from torch import nn

from tersa.deploy.folder import (
    CONFIG,
    WEIGHTS,
    damaged,
    holds_text_model,
    is_saved,
    read_file,
    read_manifest,
)
from tersa.deploy.migrate import current_weights
from tersa.deploy.modules import RuntimeModule
from tersa.deploy.opening import open_folder, own_device, read_compiled, target_on
from tersa.errors import TersaError
from tersa.models.any_spec import exports
from tersa.models.build import from_weights
from tersa.models.devices import find_device
from tersa.models.traced_spec import TracedSpec
from tersa.targets.cuda.runtime import TorchRuntime


def load(
    folder: str | os.PathLike[str],
    *,
    device: str | None = None,
    runtime: Literal["fastest", "torch", "stages"] = "fastest",
    threads: int | None = None,
) -> nn.Module:
    """A saved model, in eval mode, with `.preprocess` and `.labels`.

    By default it is the fast model: its target's files or, on a GPU that it was not made for, a CUDA graph. With
    `runtime="torch"` it is an ordinary float32 module with the same token schedule and draft, which can be trained.

    With `runtime="stages"`, a folder of the target cuda gives a list of its stages, to export.
    With no `device`, the fast model runs on the one that it was made for, and any other on the CPU.

    A language model, or any whose attention was compressed, comes back as a transformers model.
    """
    if runtime not in ("fastest", "torch", "stages"):
        raise TersaError(f"There is no runtime named {runtime!r}. Choose 'fastest', 'torch' or 'stages'.")
    path, target = Path(folder), find_device(device or "cpu")
    if holds_text_model(path) if is_saved(path) else (path / CONFIG).exists():
        from tersa.deploy.language import load_transformers  # transformers takes seconds to import

        return load_transformers(path).to(target)
    manifest = read_manifest(path)
    own = own_device(path, manifest, device)
    if runtime == "stages":
        return nn.ModuleList(target_on(path, manifest, own or "cpu").modules(read_compiled(path, manifest)))
    if runtime == "fastest" and exports(manifest.spec) and own:
        return RuntimeModule(manifest.spec, open_folder(path, manifest, threads, device=own))
    if isinstance(manifest.spec, TracedSpec):
        raise TersaError(
            f"{path} holds a traced {manifest.spec.traced}, which exists only in the files of its target. Load it "
            "with the default device and runtime."
        )
    weights = current_weights(safetensors.torch.load(read_file(path, manifest, WEIGHTS)))
    try:
        model = from_weights(manifest.spec, weights)
    except RuntimeError as error:
        raise damaged(path, "the weights do not fit the architecture in tersa.json") from error
    if runtime == "torch":
        return model.to(target)
    return RuntimeModule(manifest.spec, TorchRuntime.of_model(model, target, half=manifest.precision != "fp32"))
