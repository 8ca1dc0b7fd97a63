"""Progress bars and notices, on stderr."""

import inspect
import sys
import time
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import wraps
from itertools import islice
from typing import Any, TypeVar, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tersa.options import with_keywords

Item = TypeVar("Item")
Job = TypeVar("Job", bound=Callable[..., Any])

LOG_SECONDS = 15.0
_enabled = ContextVar("enabled", default=False)
_cautioned = set[str]()


@contextmanager
def showing_progress(enabled: bool = True) -> Iterator[None]:
    """Turns progress bars and notices on or off."""
    token = _enabled.set(enabled)
    try:
        yield
    finally:
        _enabled.reset(token)


def takes_progress(job: Job) -> Job:
    """Gives a job the keyword `progress`. Without it, the job shows its progress only under the `tersa` command."""

    @wraps(job)
    def run(*arguments: Any, progress: bool | None = None, **keywords: Any) -> Any:
        if progress is None:
            return job(*arguments, **keywords)
        with showing_progress(progress):
            result = job(*arguments, **keywords)
        return _stepwise(result, progress) if inspect.isgenerator(result) else result

    keyword = inspect.Parameter("progress", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=bool | None)
    return cast(Job, with_keywords(run, [keyword]))


def _stepwise(items: Generator[Item, Any, Any], progress: bool) -> Iterator[Item]:
    """Between its items the caller runs, with its own setting."""
    with closing(items):
        while True:
            with showing_progress(progress):
                if not (step := [*islice(items, 1)]):
                    return
            yield step[0]


def notice(message: str, always: bool = False) -> None:
    """Prints a line on stderr, if progress is shown or `always`."""
    if always or _enabled.get():
        print(printable(message), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """File names and labels may hold control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def track(items: Collection[Item], title: str) -> Iterator[Item]:
    """Iterates with a bar that shows the time left. In a log it prints a line now and then instead."""
    if not _enabled.get():
        yield from items
    elif sys.stderr.isatty():
        columns = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "left"
        with Progress(
            *columns, console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
        ) as bar:
            task, drawn = bar.add_task(title, total=len(items)), 0.0
            for item in items:
                # Drawn between items, never by a thread, which would disturb the timer.
                if time.monotonic() - drawn > 0.2:
                    bar.refresh()
                    drawn = time.monotonic()
                yield item
                bar.advance(task)
    else:
        start = logged = time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            if (now := time.monotonic()) - logged > LOG_SECONDS and done < len(items):
                notice(f"{title}: {done}/{len(items)}, about {(now - start) / done * (len(items) - done):.0f} s left")
                logged = now


def caution(message: str) -> None:
    """A notice that a caller in Python gets too, but only once, however often a job runs."""
    notice(message, always=message not in _cautioned)
    _cautioned.add(message)
