"""Writes a folder or a file so that it appears whole or not at all. Only files that Tersa wrote are ever deleted."""

import contextlib
import glob
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from tersa.deploy.folder import MANIFEST, own_files
from tersa.errors import TersaError


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other jobs from writing this folder. The system frees the lock if the process is killed."""
    target = folder.resolve()
    if target == target.parent:
        raise TersaError(f"{folder} cannot be replaced. Name a new folder inside it.")
    check_writable(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    file = target.with_name(f".{target.name}.lock")
    lock = FileLock(file)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise TersaError(f"Another Tersa job is writing to {folder}. Wait for it, or choose another name.") from error
    try:
        _sweep(target, dead_only=False)
        yield
    finally:
        with contextlib.suppress(OSError):  # before the release, so that it is never the next job's lock
            file.unlink()
        lock.release()


def sibling(folder: Path, suffix: str) -> Path:
    """Returns the path beside the folder, under its name with this ending."""
    whole = folder if folder.name not in ("", "..") else folder.resolve()
    return whole.with_name(whole.name + suffix)


def check_destination(folder: Path, force: bool, size: int = 0, names: Collection[str] = ()) -> None:
    """Raises what `write_folder` would for files of these names, so that a long job can fail before it starts."""
    target = folder.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        if not (target / MANIFEST).is_file():
            raise TersaError(
                f"{folder} exists and is not a Tersa folder, so not even --force replaces it. Choose another name."
            )
        if not force:
            raise TersaError(f"{folder} already exists. Choose another name, or replace it with --force.")
        for name in sorted(set(names) - own_files(target)):
            if os.path.lexists(target / name):
                raise TersaError(f"{folder / name} is not Tersa's, and would be replaced. Move it, or save elsewhere.")
    if Path.cwd().is_relative_to(target) or os.path.ismount(target):
        raise TersaError(
            f"{folder} is the current folder or a mount point, which cannot be replaced. Name a new folder inside it."
        )
    check_writable(folder, size)


def check_writable(folder: Path, size: int = 0) -> None:
    """Refuses a place that cannot be written to, or that lacks `size` bytes of room."""
    parent = next(parent for parent in folder.resolve().parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise TersaError(f"Cannot create {folder}, as {parent} is not a folder that you may write to.")
    if (free := shutil.disk_usage(parent).free) < size:
        raise TersaError(
            f"Not enough disk space for {folder}: it needs {size / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free."
        )


def check_not_input(folder: Path, inputs: Iterable[Path]) -> None:
    """Refuses an output folder that holds one of `inputs`, the folders and files of the job's models."""
    homes = (source.parent if source.is_file() else source for source in inputs)
    if folder.exists() and any(home.exists() and folder.samefile(home) for home in homes):
        raise TersaError(f"{folder} holds a model that this job reads, so it is never replaced. Choose another name.")


@contextlib.contextmanager
def keeping_work(place: Path | None) -> Iterator[None]:
    """Adds to any error of a job's last steps where the finished work is."""
    kept = f"The finished work is kept in {place}: repeat the command with --resume."
    try:
        yield
    except Exception as error:
        if place and isinstance(error, TersaError):
            raise TersaError(f"{error} {kept}") from error
        if place:
            error.add_note(kept)
        raise


def write_file(path: Path, content: bytes) -> None:
    """Replaces the file in one step."""
    with _staged(path) as staging:
        _write(staging, content)


@contextlib.contextmanager
def _staged(path: Path) -> Iterator[Path]:
    staging = path.with_name(f".{path.name}.partial-{os.getpid()}-0")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _sweep(path)
        yield staging
        staging.replace(path)
    except OSError as error:
        raise TersaError(f"Could not write {path}: {error.strerror}. Free some space, or save elsewhere.") from error
    finally:
        with contextlib.suppress(OSError):
            staging.unlink()


def remove_file(path: Path) -> None:
    """One that `write_file` wrote, with what a kill left of its next version."""
    _sweep(path, dead_only=False)
    path.unlink(missing_ok=True)


def write_folder(folder: Path, files: Mapping[str, bytes], force: bool = False) -> None:
    """Writes the folder whole or not at all. Whatever else an earlier one holds moves into it."""
    target = folder.resolve()
    _sweep(target)
    check_destination(folder, force, sum(map(len, files.values())), files)
    staging = target.with_name(f".{target.name}.partial-{os.getpid()}-{uuid.uuid4().hex[:8]}")
    previous = target.with_name(staging.name.replace(".partial-", ".previous-"))
    try:
        staging.mkdir(parents=True)
        for name, content in files.items():
            _write(staging / name, content)
        check_destination(folder, force, names=files)
        if target.exists():
            shutil.copymode(target, staging)
            target.rename(previous)
        staging.rename(target)
    except OSError as error:
        raise TersaError(f"Could not write {folder}: {error.strerror}. Free some space, or save elsewhere.") from error
    finally:
        _settle(previous, target)
        shutil.rmtree(staging, ignore_errors=True)


def _settle(previous: Path, target: Path) -> None:
    """Ends a replacement, wherever it stopped: the old folder comes back, or hands the user's files to the new one."""
    if not previous.exists():
        return
    if not (target / MANIFEST).exists():
        previous.rename(target)  # which fails if the user has since put files there
        return
    ours = own_files(previous)
    # The user's files go first, and the manifest last, as it says which are ours.
    for entry in sorted(previous.iterdir(), key=lambda entry: (entry.name in ours, entry.name == MANIFEST)):
        if entry.name in ours:
            entry.unlink()
        elif os.path.lexists(target / entry.name):
            raise TersaError(f"{entry} could not go back to {target}, which has a file of that name. Move one of them.")
        else:
            entry.rename(target / entry.name)
    previous.rmdir()


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sweep(target: Path, dead_only: bool = True) -> None:
    """Clears up after runs that were killed on their way to this path. Under a lock, no other run is alive."""
    for leftover in sorted(target.parent.glob(f".{glob.escape(target.name)}.p*")):
        if not (match := re.fullmatch(rf"\.{re.escape(target.name)}\.(partial|previous)-(\d+)-\w+", leftover.name)):
            continue
        if dead_only and psutil.pid_exists(int(match[2])):
            continue
        if match[1] == "previous":
            _settle(leftover, target)
        else:
            shutil.rmtree(leftover, ignore_errors=True)
            leftover.unlink(missing_ok=True)
