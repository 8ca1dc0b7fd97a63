"""Opens a saved folder in its target's runtime, without torch."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from tersa.deploy.folder import MANIFEST, Manifest, check_file, damaged, read_file
from tersa.deploy.migrate import format_notes
from tersa.deploy.runner import Runner
from tersa.graph.files import Files
from tersa.models.any_spec import signature_of
from tersa.models.runtime import Runtime, as_signed
from tersa.progress import caution
from tersa.resources import default_threads
from tersa.targets import TARGETS, find_target
from tersa.targets.base import Target

FEEDERS = 3  # batches in flight on a GPU: one is read, one decoded, and one run


def target_of(folder: Path, manifest: Manifest) -> Target:
    """Returns the target that a folder was made for."""
    if manifest.target not in TARGETS:
        raise damaged(folder, f"{MANIFEST} names the unknown target {manifest.target!r}")
    return find_target(manifest.target)


def own_device(folder: Path, manifest: Manifest, device: str | None) -> str | None:
    """Where the files of its target run, given the user's --device. It is None if they cannot run there."""
    target = target_of(folder, manifest)
    if device is None:
        return target.usual_device()
    return device if device == "cpu" or device.partition(":")[0] == target.made_for else None


def target_on(folder: Path, manifest: Manifest, device: str) -> Target:
    """The folder's target, ready to run on its own device or on the CPU."""
    target = target_of(folder, manifest)
    if device != "cpu":
        target.prepare(device)
    elif target.made_for != "cpu":
        caution(f"{folder} is made for a GPU. On the CPU it runs slowly, and in float32, which was not certified.")
    return target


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
    target, spec, signature = target_on(folder, manifest, device), manifest.spec, signature_of(manifest.spec)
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
    folder: Path, manifest: Manifest, batch: int | None, threads: int | None, workers: int, paths: bool, device: str
) -> Runner:
    """Opens a saved folder for pictures. With no `batch`, it runs at the one that it was tuned for, or fills a GPU."""
    session, spec = open_folder(folder, manifest, threads, workers, device, paths), manifest.spec
    is_rounded = manifest.precision == "int8" or device != "cpu"
    runtime = f"{session.name} {manifest.precision if is_rounded else 'fp32'}"
    runner = Runner(spec, session, runtime, batch or manifest.batch, session.route, format_notes(spec), None, workers)
    return runner if target_of(folder, manifest).made_for == "cpu" else _fed(runner, batch, threads, device)


def _fed(runner: Runner, batch: int | None, threads: int | None, device: str) -> Runner:
    from tersa.data.device_decoder import DeviceDecoder
    from tersa.targets.cuda.runtime import full_batch

    preprocess, decoders = runner.spec.preprocess, max((threads or default_threads()) // (FEEDERS - 1), 1)
    batch = batch or (runner.batch if device == "cpu" else full_batch(preprocess.crop))
    return replace(runner, batch=batch, workers=FEEDERS, decoder=DeviceDecoder(preprocess, device), decoders=decoders)
