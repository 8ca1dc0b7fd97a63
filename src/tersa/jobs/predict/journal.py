"""`predict -o FILE`: the answers grow in FILE.partial, and a hidden journal says how far they are whole."""

import hashlib
import json
import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tersa.deploy.atomic import locked
from tersa.deploy.resume import checked_record, earlier_work
from tersa.errors import TersaError
from tersa.jobs.predict.answers import Answer
from tersa.jobs.predict.formats import Format

JOURNAL_VERSION = 1
SYNC_SECONDS = 2.0


class Entry(NamedTuple):
    position: int  # of a picture that was read
    end: int  # of its answer in the file
    drafted: int


def digest(names: Iterable[object]) -> str:
    """Hashes these values as text."""
    return hashlib.sha256("\0".join(map(str, names)).encode(errors="surrogateescape")).hexdigest()


def partial_name(output: Path) -> Path:
    """Returns the name that the output has until it is whole."""
    return output.with_name(f"{output.name}.partial")


def run_line(run: dict[str, Any]) -> bytes:
    """Writes the journal's first line, which says what the run is."""
    return json.dumps({"format_version": JOURNAL_VERSION, "run": run}).encode() + b"\n"


def check_run(journal: Path, run: dict[str, Any]) -> None:
    """Refuses to go on with a stopped job that differs from this one."""
    checked_record(journal, lambda path: path.read_bytes().partition(b"\n")[0], JOURNAL_VERSION, run)


def check_output(output: Path, resume: bool, force: bool) -> None:
    """Refuses to replace a finished output without --force."""
    if output.exists() and not force:
        finished = " It appears only when it is whole, so there is nothing to resume." * resume
        raise TersaError(f"{output} already exists.{finished} Choose another name, or replace it with --force.")


class GrowingFile:
    def __init__(self, form: Format, file: BinaryIO, journal: BinaryIO, entries: list[Entry]) -> None:
        self.form, self.file, self.journal, self.entries = form, file, journal, entries
        self.journaled, self.synced = len(entries), time.monotonic()
        self.shape: tuple[int, ...] = ()

    def append(self, answer: Answer) -> None:
        start = self.entries[-1].end if self.entries else 0
        written = self.file.write(self.form.encode(answer, first=not self.entries))
        self.entries.append(Entry(answer.position, start + written, int(answer.drafted)))
        self.shape = answer.output.shape
        if time.monotonic() - self.synced > SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        """The answers reach the disk before the journal names them, so even a power cut leaves it true."""
        self.file.flush()
        os.fsync(self.file.fileno())
        self.journal.writelines(b"%d %d %d\n" % entry for entry in self.entries[self.journaled :])
        self.journal.flush()
        self.journaled, self.synced = len(self.entries), time.monotonic()

    def earlier(self, shape: tuple[int, ...]) -> Iterator[tuple[int, np.ndarray, bool]]:
        """What a stopped run wrote to a file of raw outputs."""
        size = 4 * math.prod(shape)
        for entry in self.entries:
            self.file.seek(entry.end - size)
            yield entry.position, np.frombuffer(self.file.read(size), "<f4").reshape(shape), bool(entry.drafted)


@contextmanager
def growing_file(
    output: Path, form: Format, run: dict[str, Any] | None, resume: bool, force: bool
) -> Iterator[GrowingFile]:
    """Opens the output, which gets its name if the block ends well. Otherwise a `run` stays for --resume."""
    partial, journal_path = partial_name(output), output.with_name(f".{output.name}.journal")
    with locked(output), ExitStack() as stack:
        if os.path.lexists(partial) and not (journal_path.exists() and partial.is_file()):
            raise TersaError(f"{partial} is in the way, and is not an unfinished file of Tersa's. Move it.")
        if partial.exists() and partial.stat().st_size and not (resume or force):
            raise earlier_work(partial)
        entries = _entries(journal_path, partial, run or {}) if resume and partial.exists() else []
        journal = stack.enter_context(journal_path.open("ab"))
        opening = run_line(run or {})
        journal.truncate(len(opening) + sum(len(b"%d %d %d\n" % entry) for entry in entries) if entries else 0)
        journal.write(b"" if entries else opening)
        journal.flush()
        file = stack.enter_context(partial.open("r+b" if entries else "w+b"))
        file.truncate(file.seek(entries[-1].end if entries else 0))
        growing, whole = GrowingFile(form, file, journal, entries), False
        try:
            yield growing
            form.finish(file, len(entries), growing.shape)
            file.flush()
            whole = True
        finally:
            growing.sync()
            stack.close()
            if whole:
                partial.replace(output)
            if whole or run is None or not entries:
                partial.unlink(missing_ok=True)
                journal_path.unlink()


def _entries(journal: Path, partial: Path, run: dict[str, Any]) -> list[Entry]:
    """All but the last, which is done again: so a job that goes on always has a picture left that can be read."""
    check_run(journal, run)
    _, *lines = journal.read_bytes().split(b"\n")
    entries, size = list[Entry](), partial.stat().st_size
    for line in lines[:-1]:  # a kill may have cut the last one short
        numbers = line.split()
        if len(numbers) != len(Entry._fields) or not all(map(bytes.isdigit, numbers)) or int(numbers[1]) > size:
            break
        entries.append(Entry(*map(int, numbers)))
    return entries[:-1]
