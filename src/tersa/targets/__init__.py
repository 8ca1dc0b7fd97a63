"""The runtimes that `speedup` makes a model for. Each is imported on demand, and those for a CPU need no torch."""

from pkgutil import resolve_name

from tersa.errors import TersaError
from tersa.targets.base import Target

DEFAULT_TARGET = "onnxruntime"
TARGETS = {
    "onnxruntime": "tersa.targets.onnxruntime:OnnxRuntime",
    "openvino": "tersa.targets.openvino:OpenVino",
    "portable": "tersa.targets.portable:Portable",
    "cuda": "tersa.targets.cuda.target:Cuda",
}


def find_target(name: str = DEFAULT_TARGET) -> Target:
    """Returns the target of this name."""
    if name not in TARGETS:
        raise TersaError(f"There is no target named {name!r}. Choose from: {', '.join(TARGETS)}.")
    return resolve_name(TARGETS[name])()
