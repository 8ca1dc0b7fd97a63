"""The runtimes that `speedup` makes a model for. Each is imported on demand, and opens its files without torch."""

from pathlib import Path
from pkgutil import resolve_name

from tersa.deploy.folder import Manifest, read_compiled
from tersa.deploy.session import Runtime
from tersa.deploy.targets.base import Target
from tersa.errors import TersaError

TARGETS = {
    "onnxruntime": "tersa.deploy.targets.onnxruntime:OnnxRuntime",
    "openvino": "tersa.deploy.targets.openvino:OpenVino",
    "portable": "tersa.deploy.targets.portable:Portable",
    "cuda": "tersa.deploy.targets.cuda:Cuda",
}
DEFAULT_TARGET = "onnxruntime"


def find_target(name: str = DEFAULT_TARGET) -> Target:
    if name not in TARGETS:
        raise TersaError(f"There is no target named {name!r}. Choose from: {', '.join(TARGETS)}.")
    return resolve_name(TARGETS[name])()


def open_folder(folder: Path, manifest: Manifest, threads: int | None, lanes: int = 1) -> Runtime:
    """On the CPU."""
    files = read_compiled(folder, manifest)
    runtime = find_target(manifest.target).open(files, threads, bool(manifest.spec.draft), lanes)
    runtime.singly |= manifest.mixes_batch
    return runtime
