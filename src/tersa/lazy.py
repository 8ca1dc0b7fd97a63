"""SciPy, imported where it is first used. So a server, which never uses it, need not have it."""

from importlib import import_module
from typing import Any


class _Package:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, part: str) -> Any:
        if part.startswith("_"):  # as tools that inspect a module ask
            raise AttributeError(part)
        return import_module(f"{self._name}.{part}")


scipy = _Package("scipy")
