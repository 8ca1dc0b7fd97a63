"""A call of a job, as the command that repeats it."""

import inspect
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tersa.options import flag_of


@dataclass(frozen=True)
class Call:
    job: Callable[..., object]
    arguments: dict[str, Any]

    def repeated(self, **changes: Any) -> str:
        """Writes it as a shell command or, if an argument exists only in Python, as a call with gaps."""
        given = self.arguments | self.arguments.get("described", {}) | changes
        written = {name: _written(value) for name, value in given.items()}
        first, second, *others = inspect.signature(self.job).parameters.values()
        inputs = [written[first.name], written[second.name]]
        defaults = {one.name: _written(one.default) for one in others}
        options = {name: written[name] for name, default in defaults.items() if written.get(name, default) != default}
        if not all(isinstance(one, str) for one in inputs) or ... in options.values():
            keywords = (f"{name}={value!r}".replace("=Ellipsis", "=...") for name, value in options.items())
            return f"tersa.{self.job.__name__}(..., {', '.join(keywords)})"
        words = [word for name, value in options.items() for word in _words(name, value)]
        return shlex.join(["tersa", self.job.__name__, *inputs, *words])


def _written(value: Any) -> Any:
    """An ellipsis for what no flag can say."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if value is None or isinstance(value, str | int | float) else ...


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag_of(name if value else f"no_{name}")]
    return [flag_of(name), str(value)]
