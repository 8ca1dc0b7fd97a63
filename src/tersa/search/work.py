"""The private folder DIR.work. It keeps each finished step, so that a stopped run or a review does not repeat it."""

import contextlib
import copy
import hashlib
import json
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError
from torch import Tensor

from tersa.certify.images import ImageSet
from tersa.deploy.atomic import write_file
from tersa.deploy.resume import AFRESH, checked_record, earlier_work, work_folder
from tersa.errors import TersaError
from tersa.kinds.origin import same_outputs
from tersa.models.spec import Run
from tersa.progress import notice

WORK_VERSION = 2
MARKER, STEPS = "work.json", "steps"
SAVE_SECONDS = 60

Arrays = dict[str, np.ndarray]


def check_work_folder(output: Path, force: bool) -> bool:
    """Whether there is one already. Only with `force` may it hold any work, finished or not."""
    folder = work_folder(output)
    if (folder / MARKER).is_file():
        if any((folder / STEPS).glob("*")) and not force:
            raise earlier_work(folder)
        return True
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise TersaError(f"{folder} exists and is not Tersa's, but the work would go there. Choose another name.")
    return False


class Work:
    """Every step depends on the model, which its `probe` stands for. With no output, the folder is temporary."""

    def __init__(self, probe: list[float], output: Path | None = None, resume: bool = False) -> None:
        """It changes nothing until it is `starting`."""
        self.probe, self.scope, self.kept = probe, "", list[str]()
        self.folder = work_folder(output) if output else Path(tempfile.mkdtemp(prefix="tersa-"))
        if output is None:
            weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self.resumed = resume and (self.folder / MARKER).is_file()
        if self.resumed:
            record = checked_record(self.folder / MARKER, Path.read_bytes, WORK_VERSION, {})
            if not same_outputs(probe, record.get("probe", [])):
                raise self.of_another_model()
            notice(f"Resuming from {self.folder}")
        elif resume:
            notice(f"There is no work to resume in {self.folder}, so the job starts afresh", always=True)

    def of_another_model(self) -> TersaError:
        return TersaError(f"{self.folder} is from another model, or other preprocessing. Give that model, {AFRESH}.")

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """If a new run is refused in this block, it leaves no steps, so that the corrected command can simply run."""
        if not self.resumed:
            self._empty(self.folder)
        try:
            yield
        except TersaError:
            if not self.resumed:
                shutil.rmtree(self.folder / STEPS, ignore_errors=True)
                if [entry.name for entry in self.folder.iterdir()] == [MARKER]:
                    shutil.rmtree(self.folder)
            raise

    def keeping(self, what: str) -> None:
        """Tells the user of a step that is not repeated."""
        if what not in self.kept:
            self.kept.append(what)
            notice(f"Keeping {what}")

    def within(self, scope: str) -> Self:
        """Returns a view for the steps that also depend on `scope`."""
        view = copy.copy(self)
        view.scope = f"{self.scope}{scope} "
        return view

    def path(self, key: str) -> Path:
        return self.folder / STEPS / hashlib.sha256(f"{self.scope}{key}".encode()).hexdigest()[:24]

    def once(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        if (arrays := self.read(key)) is None:
            arrays = compute()
            self.write(key, arrays)
        return arrays

    def listed(self, key: str, compute: Callable[[], Any]) -> Any:
        """A step whose result is JSON."""
        arrays = self.once(key, lambda: {"json": np.frombuffer(json.dumps(compute()).encode(), np.uint8)})
        return json.loads(arrays["json"].tobytes())

    def has(self, key: str) -> bool:
        return self._file(key).exists()

    def known(self, key: str) -> dict[np.uint64, np.ndarray]:
        """A model's outputs so far, by each image's digest."""
        saved = self.read(key)
        return dict(zip(saved["digests"], saved["outputs"], strict=True)) if saved else {}

    def outputs(self, key: str, images: ImageSet, model: Callable[[], Run], batch: int, title: str) -> np.ndarray:
        """Returns a model's outputs. It builds the model only if there is an image that it has not run on."""
        rows, digests = self.known(key), images.input_digests
        if missing := images[[row for row, digest in enumerate(digests) if digest not in rows]]:
            run, saved_at = model(), time.monotonic()
            for number, some in enumerate(missing.subsets(batch, title), 1):
                rows.update(zip(some.input_digests, some.in_one_batch(run), strict=True))
                if number * batch >= len(missing) or time.monotonic() - saved_at > SAVE_SECONDS:
                    self.write(key, {"digests": np.array(list(rows)), "outputs": np.stack(list(rows.values()))})
                    saved_at = time.monotonic()
        return np.stack([rows[digest] for digest in digests])

    def copy_to(self, output: Path, force: bool) -> Path:
        """Makes it the work of that output, and returns its folder."""
        if (folder := work_folder(output)).resolve() != self.folder.resolve():
            check_work_folder(output, force)
            self._empty(folder)
            for step in (self.folder / STEPS).glob("*.safetensors"):
                write_file(folder / STEPS / step.name, step.read_bytes())
        return folder

    def _file(self, key: str) -> Path:
        return self.path(key).with_suffix(".safetensors")

    def _empty(self, folder: Path) -> None:
        shutil.rmtree(folder / STEPS, ignore_errors=True)
        record = {"format_version": WORK_VERSION, "run": {}, "probe": self.probe}
        write_file(folder / MARKER, json.dumps(record).encode())

    def read(self, key: str) -> Arrays | None:
        """A damaged step is done again."""
        with contextlib.suppress(FileNotFoundError, SafetensorError):
            return safetensors.numpy.load(self._file(key).read_bytes())
        return None

    def write(self, key: str, arrays: Arrays) -> None:
        content = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
        write_file(self._file(key), content)


def as_arrays(weights: dict[str, Tensor]) -> Arrays:
    """Weights, as a step keeps them."""
    return {name: weight.detach().contiguous().numpy() for name, weight in weights.items()}


def as_tensors(arrays: Arrays) -> dict[str, Tensor]:
    """The weights that a step kept."""
    return {name: torch.tensor(array) for name, array in arrays.items()}
