"""Opens a saved folder in its target's runtime, without torch."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tersa.deploy.folder import MANIFEST, Manifest, check_file, damaged, read_file
from tersa.deploy.migrate import format_notes
from tersa.deploy.runner import Runner
from tersa.graph.files import Files
from tersa.models.any_spec import signature_of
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
    return {name: read_file(folder, manifest, name) for name in _compiled_names(folder, manifest)}


def _compiled_names(folder: Path, manifest: Manifest) -> list[str]:
    target = target_of(folder, manifest)
    return [name for name in target.files if name in (*target.needs(manifest.spec.cascade), *manifest.sha256)]


def open_folder(
    folder: Path, manifest: Manifest, threads: int | None, workers: int = 1, device: str = "cpu", paths: bool = True
) -> Runtime:
    """Opens a saved folder in its target's runtime. Only a target for a GPU takes another device.

    Without `paths`, it need not tell which images a draft answered.
    """
    target, spec, signature = target_of(folder, manifest), manifest.spec, signature_of(manifest.spec)
    if device != "cpu":
        target.prepare(device)
    reads_inside = (paths and spec.cascade) or (signature and signature.argmax)
    if target.opens_in_place(spec.cascade) and not reads_inside:
        with ThreadPoolExecutor(1) as pool:  # a damaged file's own error gives way to that of its checksum
            names = _compiled_names(folder, manifest)
            checks = pool.map(partial(check_file, folder), names, map(manifest.sha256.get, names))
            try:
                runtime = target.open_in_place(folder, threads, workers)
            finally:
                list(checks)
    else:
        runtime = target.open(read_compiled(folder, manifest), threads, spec.cascade, workers)
    if manifest.mixes_batch:
        runtime.fixed_batch = 1
    return as_signed(runtime, spec)


def open_runner(
    folder: Path, manifest: Manifest, batch: int | None, threads: int | None, workers: int, paths: bool
) -> Runner:
    """Opens a saved folder on the CPU. With no `batch`, it runs at the one that it was tuned for."""
    session, spec = open_folder(folder, manifest, threads, workers, paths=paths), manifest.spec
    in_float32 = manifest.precision == "fp16" and target_of(folder, manifest).made_for == "cpu"  # it was only checked
    runtime = f"{session.name} {'fp32' if in_float32 else manifest.precision}"
    return Runner(spec, session, runtime, batch or manifest.batch, session.route, format_notes(spec), None, workers)
