"""A search's finished work, so that a killed run or a second budget does not repeat it."""

import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from tersa.deploy.atomic import check_destination, write_file
from tersa.deploy.folder import MANIFEST, WEIGHTS
from tersa.jobs.train.checkpoint import checked_metadata
from tersa.progress import notice

SEARCH_VERSION = 1
SEARCH = "search.safetensors"
OUR_FILES = {MANIFEST, WEIGHTS, SEARCH, "report.json", "report.html"}

Arrays = dict[str, np.ndarray]


def check_output(output: Path, resume: bool, force: bool, compiled: Iterable[str]) -> bool:
    """Whether the folder may be replaced. To resume a finished search is to ask for that."""
    force = force or (resume and (output / SEARCH).is_file())
    check_destination(output, force, names={*OUR_FILES, *compiled})
    return force


def earlier_run(output: Path) -> dict[str, Any] | None:
    """What the work that `--resume` would read was made from. None if there is none that can be read."""
    with (
        suppress(IndexError, KeyError, TypeError, ValueError, SafetensorError),
        safe_open(_earlier(output)[0], "np") as file,
    ):
        return dict(json.loads(file.metadata()["tersa"])["run"])
    return None


def _work_folder(output: Path) -> Path:
    return output.resolve().with_name(f".{output.resolve().name}.search")


def _earlier(output: Path) -> list[Path]:
    return [path for path in (_work_folder(output) / SEARCH, output / SEARCH) if path.is_file()]


class Store:
    """While a job runs, the work is in a hidden folder beside the output. It ends as a file in the saved folder."""

    def __init__(self, output: Path | None = None, run: dict[str, Any] | None = None, resume: bool = False) -> None:
        self.run, self.entries = run or {}, dict[str, Arrays]()
        self.folder = None if output is None else _work_folder(output)
        if output is None:
            return
        if resume and (earlier := _earlier(output)):
            self._read(earlier[0])
            notice(f"Resuming, with {len(self.entries)} finished steps")
        else:
            self.remove()
            if resume:
                notice("There is no finished work to resume, so the search starts afresh")

    def once(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        if key not in self.entries:
            self.entries[key] = {name: np.asarray(array, order="C") for name, array in compute().items()}
            if self.folder:
                write_file(self.folder / SEARCH, self.content())
        return self.entries[key]

    def array(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        return self.once(key, lambda: {"value": compute()})["value"]

    def content(self) -> bytes:
        arrays = {f"{key}/{name}": array for key, entry in self.entries.items() for name, array in entry.items()}
        return safetensors.numpy.save(
            arrays, {"tersa": json.dumps({"format_version": SEARCH_VERSION, "run": self.run})}
        )

    def remove(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _read(self, path: Path) -> None:
        checked_metadata(path, SEARCH_VERSION, self.run, "or start afresh without --resume")
        for name, array in safetensors.numpy.load_file(path).items():
            key, _, field = name.rpartition("/")
            self.entries.setdefault(key, {})[field] = array


def as_array(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def as_text(array: np.ndarray) -> str:
    return array.tobytes().decode()
