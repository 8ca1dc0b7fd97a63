"""Progress bars and notices, on stderr."""

import inspect
import sys
import threading
import time
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import wraps
from itertools import islice
from typing import Any, TypeVar, cast

from tersa.options import Function, with_keywords

Item = TypeVar("Item")

LOG_SECONDS, WAKE_SECONDS = 8.0, 0.5
OVERDUE = 0.15  # of a step's estimate, which is taken to be left once that has passed
_whole = ContextVar["WholeJob | None"]("whole", default=None)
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


def takes_progress(job: Function) -> Function:
    """Gives a job the keyword `progress`. Without it, the job shows its progress only under the `tersa` command."""

    @wraps(job)
    def run(*arguments: Any, progress: bool | None = None, **keywords: Any) -> Any:
        if progress is None:
            return job(*arguments, **keywords)
        with showing_progress(progress):
            result = job(*arguments, **keywords)
        return _stepwise(result, progress) if inspect.isgenerator(result) else result

    keyword = inspect.Parameter("progress", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=bool | None)
    return cast(Function, with_keywords(run, [keyword]))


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
    if not (always or _enabled.get()):
        return
    if whole := _whole.get():
        whole.doing = message
        whole.say(message)
    else:
        print(printable(message), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """File names and labels may hold control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def track(items: Collection[Item], title: str, unit: str = "") -> Iterator[Item]:
    """Iterates with a bar that shows the time left. In a log it prints a line now and then instead."""
    if not _enabled.get():
        yield from items
    elif whole := _whole.get():
        for done, item in enumerate(items):
            whole.doing = f"{title}: {done:,} of {len(items):,} {unit}".rstrip()
            yield item
        whole.doing = "Working"
    elif sys.stderr.isatty():
        from rich.console import Console  # a server should not wait for it
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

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


class WholeJob:
    """One bar for all of a long job's steps. In a log, a line breaks any long silence instead."""

    def __init__(self) -> None:
        self.started = self.printed = self.step_started = time.monotonic()
        self.doing, self.steps = "Loading the model", dict[str, float]()  # the seconds of those that are left
        self.stream = sys.stderr  # which a step may redirect, to silence a library
        self.console: Any = None  # while the bar is drawn

    def expect(self, steps: dict[str, float]) -> None:
        self.steps, self.step_started = steps, time.monotonic()

    def finish(self, step: str) -> None:
        self.expect({name: seconds for name, seconds in self.steps.items() if name != step})

    def outlook(self) -> tuple[float, str]:
        """The share that is done, and the time that is left."""
        now, (current, *later) = time.monotonic(), self.steps.values() or [0.0]
        left = max(current - (now - self.step_started), OVERDUE * current) + sum(later)
        words = f"about {left / 60:.0f} min left" if left > 60 else "under a minute left"
        return (now - self.started) / (now - self.started + left), words

    def say(self, line: str) -> None:
        self.printed = time.monotonic()
        if self.console:
            self.console.out(printable(line), highlight=False)
        else:
            print(printable(line), file=self.stream, flush=True)

    def log(self) -> None:
        share, left = self.outlook()
        self.say(f"[{share:.0%}, {left}] " * bool(self.steps) + self.doing)

    def follow(self, ended: threading.Event) -> None:
        """It wakes too seldom to disturb a timing. Until there is an estimate, downloads may draw their own bars."""
        while not (self.steps and self.stream.isatty()):
            if ended.wait(WAKE_SECONDS):
                return
            if time.monotonic() - self.printed > LOG_SECONDS:
                self.log()
        self.draw(ended)

    def draw(self, ended: threading.Event) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = BarColumn(20), TextColumn("{task.percentage:.0f}%, {task.description}", markup=False)
        options: dict[str, Any] = dict.fromkeys(["auto_refresh", "redirect_stdout", "redirect_stderr"], False)
        self.console = Console(file=self.stream)
        with Progress(*columns, console=self.console, transient=True, **options) as bar:
            task = bar.add_task("", total=1)
            while not ended.wait(WAKE_SECONDS):
                share, left = self.outlook()
                text = f"{left}. {printable(self.doing)}"[: max(bar.console.width - 28, 10)]
                bar.update(task, completed=share, description=text, refresh=True)


@contextmanager
def whole_job() -> Iterator[WholeJob]:
    """Its bar takes the place of all others."""
    whole, ended = WholeJob(), threading.Event()
    if not _enabled.get():
        yield whole
        return
    follower, token = threading.Thread(target=whole.follow, args=[ended], daemon=True), _whole.set(whole)
    follower.start()
    try:
        yield whole
    finally:
        ended.set()
        follower.join()
        _whole.reset(token)


def caution(message: str) -> None:
    """A notice that a caller in Python gets too, but only once, however often a job runs."""
    notice(message, always=message not in _cautioned)
    _cautioned.add(message)
