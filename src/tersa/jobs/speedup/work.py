"""The private folder DIR.work. It keeps each finished step, so that a stopped run or a review does not repeat it."""

import contextlib
import copy
import hashlib
import json
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from tersa.deploy.atomic import write_file
from tersa.errors import TersaError
from tersa.jobs.resume import checked_record, stopped_work
from tersa.jobs.speedup.images import Part
from tersa.models.spec import Run
from tersa.progress import notice, track

WORK_VERSION = 1
MARKER, STEPS, FINISHED = "work.json", "steps", "steps/finished"
SAVE_SECONDS = 60

Arrays = dict[str, np.ndarray]


def work_folder(output: Path) -> Path:
    whole = output if output.name not in ("", "..") else output.resolve()
    return whole.with_name(f"{whole.name}.work")


def check_work_folder(output: Path, force: bool) -> bool:
    """Whether there is one already. Only with `force` may it be that of a stopped run."""
    folder = work_folder(output)
    if (folder / MARKER).is_file():
        if any((folder / STEPS).glob("*")) and not (force or (folder / FINISHED).exists()):
            raise stopped_work(folder)
        return True
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise TersaError(f"{folder} exists and is not Tersa's, but the work would go there. Choose another name.")
    return False


class Work:
    """`run` is all that every step depends on. With no output, the steps are in a temporary folder."""

    def __init__(self, run: dict[str, Any], output: Path | None = None, resume: bool = False) -> None:
        self.run, self.scope = run, ""
        self.folder = work_folder(output) if output else Path(tempfile.mkdtemp(prefix="tersa-"))
        if output is None:
            weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        if resume and (self.folder / MARKER).is_file():
            checked_record(self.folder / MARKER, Path.read_bytes, WORK_VERSION, run)
            notice(f"Resuming from {self.folder}")
            return
        if resume:
            notice(f"There is no work to resume in {self.folder}, so the job starts afresh", always=True)
        self._start(self.folder)

    def within(self, scope: str) -> Self:
        """For steps that also depend on this."""
        view = copy.copy(self)
        view.scope = f"{self.scope}{scope} "
        return view

    def path(self, key: str) -> Path:
        return self.folder / STEPS / hashlib.sha256(f"{self.scope}{key}".encode()).hexdigest()[:24]

    def once(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        if (arrays := self._read(key)) is None:
            self._write(key, arrays := compute())
        return arrays

    def outputs(self, key: str, images: Part, model: Callable[[], Run], batch: int, title: str) -> np.ndarray:
        """Of a model that is built only if there is an image that it has not run on."""
        saved = self._read(key)
        rows = dict(zip(saved["numbers"], saved["outputs"], strict=True)) if saved else {}
        if missing := images[~np.isin(images.numbers, list(rows))]:
            run, saved_at = model(), time.monotonic()
            for start in track(range(0, len(missing), batch), title):
                pixels = (some := missing[start : start + batch]).pixels()
                rows.update(zip(some.numbers, images.scored(pixels, run(pixels)), strict=True))
                if start + batch >= len(missing) or time.monotonic() - saved_at > SAVE_SECONDS:
                    self._write(key, {"numbers": np.array(list(rows)), "outputs": np.stack(list(rows.values()))})
                    saved_at = time.monotonic()
        return np.stack([rows[number] for number in images.numbers])

    def copy_to(self, output: Path, force: bool) -> Path:
        """Makes it the finished work of that output, and returns its folder."""
        if (folder := work_folder(output)).resolve() != self.folder.resolve():
            check_work_folder(output, force)
            self._start(folder)
            for step in (self.folder / STEPS).glob("*.safetensors"):
                write_file(folder / STEPS / step.name, step.read_bytes())
        write_file(folder / FINISHED, b"")
        return folder

    def _start(self, folder: Path) -> None:
        shutil.rmtree(folder / STEPS, ignore_errors=True)
        write_file(folder / MARKER, json.dumps({"format_version": WORK_VERSION, "run": self.run}, indent=1).encode())

    def _read(self, key: str) -> Arrays | None:
        """A damaged step is done again."""
        with contextlib.suppress(FileNotFoundError, SafetensorError):
            return safetensors.numpy.load(self.path(key).with_suffix(".safetensors").read_bytes())
        return None

    def _write(self, key: str, arrays: Arrays) -> None:
        content = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
        write_file(self.path(key).with_suffix(".safetensors"), content)
