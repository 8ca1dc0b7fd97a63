"""Opens a saved folder in its target's runtime, without torch."""

from pathlib import Path

from tersa.deploy.folder import MANIFEST, Manifest, damaged, read_file
from tersa.graph.files import Files
from tersa.models.runtime import Runtime, as_signed
from tersa.targets import TARGETS, find_target
from tersa.targets.base import Target


def target_of(folder: Path, manifest: Manifest) -> Target:
    """Returns the target that a folder was made for."""
    if manifest.target not in TARGETS:
        raise damaged(folder, f"{MANIFEST} names the unknown target {manifest.target!r}")
    return find_target(manifest.target)


def read_compiled(folder: Path, manifest: Manifest) -> Files:
    """Reads and checks the files of the folder's target."""
    target = target_of(folder, manifest)
    needed = target.needs(manifest.spec.cascade)
    return {name: read_file(folder, manifest, name) for name in target.files if name in (*needed, *manifest.sha256)}


def open_folder(
    folder: Path, manifest: Manifest, threads: int | None, workers: int = 1, device: str = "cpu"
) -> Runtime:
    """Opens a saved folder in its target's runtime. Only a target for a GPU takes another device."""
    files, target = read_compiled(folder, manifest), find_target(manifest.target)
    if device != "cpu":
        target.prepare(device)
    runtime = target.open(files, threads, manifest.spec.cascade, workers)
    if manifest.mixes_batch:
        runtime.fixed_batch = 1
    return as_signed(runtime, manifest.spec)
