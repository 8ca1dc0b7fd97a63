"""The runtimes that `speedup` makes a model for. Each is imported on demand, and opens its files without torch."""

from pathlib import Path
from pkgutil import resolve_name

from tersa.deploy.folder import DEFAULT_TARGET, MANIFEST, Files, Manifest, damaged, read_file
from tersa.deploy.session import Runtime, Signed
from tersa.deploy.targets.base import Target
from tersa.errors import TersaError
from tersa.models.any_spec import AnySpec, signature_of

TARGETS = {
    "onnxruntime": "tersa.deploy.targets.onnxruntime:OnnxRuntime",
    "openvino": "tersa.deploy.targets.openvino:OpenVino",
    "portable": "tersa.deploy.targets.portable:Portable",
    "cuda": "tersa.deploy.targets.cuda:Cuda",
}


def find_target(name: str = DEFAULT_TARGET) -> Target:
    """Returns the target of this name."""
    if name not in TARGETS:
        raise TersaError(f"There is no target named {name!r}. Choose from: {', '.join(TARGETS)}.")
    return resolve_name(TARGETS[name])()


def read_compiled(folder: Path, manifest: Manifest) -> Files:
    """Reads and checks the files of the folder's target."""
    if manifest.target not in TARGETS:
        raise damaged(folder, f"{MANIFEST} names the unknown target {manifest.target!r}")
    target = find_target(manifest.target)
    needed = target.needs(manifest.spec.cascade)
    return {name: read_file(folder, manifest, name) for name in target.files if name in (*needed, *manifest.sha256)}


def open_folder(
    folder: Path, manifest: Manifest, threads: int | None, workers: int = 1, device: str = "cpu"
) -> Runtime:
    """Opens a saved folder in its target's runtime. Only the target cuda takes another device."""
    files, target = read_compiled(folder, manifest), find_target(manifest.target)
    if device != "cpu":
        target.prepare(device)
    runtime = target.open(files, threads, manifest.spec.cascade, workers)
    if manifest.mixes_batch:
        runtime.fixed_batch = 1
    return as_signed(runtime, manifest.spec)


def as_signed(runtime: Runtime, spec: AnySpec) -> Runtime:
    """Makes a runtime take and give what Tersa's own models do, whatever its files' signature."""
    signature = signature_of(spec)
    return Signed(runtime, signature, spec.output_shape) if signature else runtime
