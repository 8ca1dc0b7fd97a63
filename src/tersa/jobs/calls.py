"""A job's arguments, as the command that repeats it."""

import inspect
import os
import shlex
from typing import Any

import tersa
from tersa.jobs.options import flag_of


def repeated_call(job: str, arguments: dict[str, Any]) -> str:
    """A shell command or, if an argument exists only in Python, a call with gaps. The first two are positional."""
    parameters = inspect.signature(getattr(tersa, job)).parameters
    first, second, *others = parameters
    options = {
        name: arguments[name] for name in others if _written(arguments[name]) != _written(parameters[name].default)
    }
    inputs = [arguments[first], arguments[second]]
    if not all(isinstance(one, str | os.PathLike) for one in inputs) or ... in map(_written, options.values()):
        keywords = (f"{name}={_written(value)!r}".replace("=Ellipsis", "=...") for name, value in options.items())
        return f"tersa.{job}(..., {', '.join(keywords)})"
    words = [word for name, value in options.items() for word in _words(name, _written(value))]
    return shlex.join(["tersa", job, *map(os.fspath, inputs), *words])


def _written(value: Any) -> Any:
    """An ellipsis for what no flag can say."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if value is None or isinstance(value, str | int | float) else ...


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag_of(name if value else f"no_{name}")]
    return [flag_of(name), str(value)]
