"""Writes a folder or a file so that it appears whole or not at all."""

import glob
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

import psutil

from tersa.deploy.folder import MANIFEST
from tersa.errors import TersaError


def check_destination(folder: Path, force: bool, size: int = 0) -> None:
    """Raises what `write_folder` would, so that a long job can fail before it starts."""
    target = folder.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        if not (target / MANIFEST).is_file():
            raise TersaError(
                f"{folder} exists and is not a Tersa folder, so not even --force replaces it. Choose another name."
            )
        if not force:
            raise TersaError(f"{folder} already exists. Choose another name, or replace it with --force.")
    if Path.cwd().is_relative_to(target) or os.path.ismount(target):
        raise TersaError(
            f"{folder} is the current folder or a mount point, which cannot be replaced. Name a new folder inside it."
        )
    check_writable(folder, size)


def check_writable(folder: Path, size: int = 0) -> None:
    parent = next(parent for parent in folder.resolve().parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise TersaError(f"Cannot create {folder}, as {parent} is not a folder that you may write to.")
    if (free := shutil.disk_usage(parent).free) < size:
        raise TersaError(
            f"Not enough disk space for {folder}: it needs {size / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free."
        )


def check_outside(data: Path, folder: Path) -> None:
    if data.resolve().is_relative_to(folder.resolve()):
        raise TersaError(f"{data} is inside {folder}, which would be replaced. Save to another folder.")


def write_file(path: Path, content: bytes) -> None:
    """Replaces the file in one step."""
    staging = path.with_name(f".{path.name}.partial-{os.getpid()}-0")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _sweep(path)
        _write(staging, content)
        staging.replace(path)
    except OSError as error:
        raise TersaError(f"Could not write {path}: {error.strerror}. Free some space, or save elsewhere.") from error
    finally:
        staging.unlink(missing_ok=True)


def write_folder(folder: Path, files: Mapping[str, bytes], force: bool = False) -> None:
    check_destination(folder, force, sum(map(len, files.values())))
    target = folder.resolve()
    _sweep(target)
    staging = target.with_name(f".{target.name}.partial-{os.getpid()}-{uuid.uuid4().hex[:8]}")
    previous = target.with_name(staging.name.replace(".partial-", ".previous-"))
    try:
        staging.mkdir(parents=True)
        for name, content in files.items():
            _write(staging / name, content)
        check_destination(folder, force)
        if target.exists():
            target.rename(previous)
        staging.rename(target)
    except OSError as error:
        raise TersaError(f"Could not write {folder}: {error.strerror}. Free some space, or save elsewhere.") from error
    finally:
        if previous.exists() and not target.exists():
            previous.rename(target)
        shutil.rmtree(staging, ignore_errors=True)
        shutil.rmtree(previous, ignore_errors=True)


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sweep(target: Path) -> None:
    """Removes what killed runs left on their way to this path."""
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.partial-*-*"):
        owner = leftover.name.split("-")[-2]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(leftover, ignore_errors=True)
            leftover.unlink(missing_ok=True)
