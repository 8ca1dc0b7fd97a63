"""A study's folder. Each finished piece of work is a file named by all that decided it, so none is done twice."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tersa.deploy.atomic import check_writable, write_file
from tersa.errors import TersaError

STORE_VERSION = 1
MARK = "study.json"


class Store:
    def __init__(self, folder: Path, title: str, force: bool, writes: bool) -> None:
        self.folder, self.title, self.writes = folder, title, writes
        mark = _read(folder / MARK)
        if mark is None and folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
            raise TersaError(f"{folder} exists and is not a study's folder. Choose another name.")
        if mark is not None and mark.get("title") != title and not force:
            raise TersaError(f"{folder} holds the study {mark.get('title')!r}. Choose another name, or pass --force.")
        check_writable(folder / MARK)

    def claim(self) -> None:
        self.write(MARK, json.dumps({"format_version": STORE_VERSION, "title": self.title}))

    def place(self, identity: dict[str, Any]) -> str:
        return f"runs/{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:20]}"

    def find(self, identity: dict[str, Any]) -> dict[str, Any] | None:
        return _read(self.folder / f"{self.place(identity)}.json")

    def once(self, identity: dict[str, Any], work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if (found := self.find(identity)) is None:
            found = {"format_version": STORE_VERSION, "identity": identity} | work()
            self.write(f"{self.place(identity)}.json", json.dumps(found))
        return found

    def write(self, name: str, text: str) -> None:
        if self.writes:
            write_file(self.folder / name, text.encode(errors="replace"))


def current_run(run: dict[str, Any]) -> dict[str, Any]:
    """Returns a saved run with all of today's keys, and with a classifier's string of hits as its `values`."""
    return {"others": {}, "parts": {}, "gradient_norms": [], "values": [*run.get("hits", "")]} | run


def _read(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        newer = fields["format_version"] > STORE_VERSION
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise TersaError(f"{path} is damaged, or not Tersa's. Remove it, or choose another folder.") from error
    if newer:
        raise TersaError(f"{path} was written by a newer Tersa. Upgrade Tersa.")
    return fields
