"""The options that several jobs take, and the files that hold them."""

import inspect
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tersa.errors import TersaError, first_line

MAX_BATCH = 1024
MAX_THREADS = 1024
MAX_TOML_BYTES = 1_000_000
MAX_LENGTHS = 32

Size = tuple[int, ...]  # (tokens,) or (height, width)
Statistics = str | float | Sequence[float] | None  # one value, or one per channel, as in 0.5 or "0.485,0.456,0.406"
Function = TypeVar("Function", bound=Callable[..., Any])


def with_keywords(function: Function, keywords: Iterable[inspect.Parameter]) -> Function:
    """Puts these in a function's signature, in place of its `**` parameter. Its help and its flags follow that."""
    signature = inspect.signature(function)
    own = [one for one in signature.parameters.values() if one.kind != one.VAR_KEYWORD]
    added = [one.replace(kind=one.KEYWORD_ONLY) for one in keywords]
    function.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    return function


def check_batch_and_threads(batch: int | None, threads: int | None) -> None:
    """Refuses a batch size or a number of threads that is out of range."""
    for name, value, highest in ("batch", batch, MAX_BATCH), ("threads", threads, MAX_THREADS):
        if value is not None and not (isinstance(value, int) and 1 <= value <= highest):
            raise TersaError(f"{name} must be a whole number from 1 to {highest}, not {value}.")


def check_ranges(**options: tuple[float, float]) -> None:
    """Refuses an option outside its range. Each comes as its value and its highest value."""
    for name, (value, highest) in options.items():
        if not 0 <= value <= highest:
            raise TersaError(f"{name.replace('_', '-')} must be from 0 to {highest}, not {value}.")


def check_seed(seed: int) -> None:
    """Refuses a seed that is out of range."""
    if not 0 <= seed < 2**32:
        raise TersaError(f"seed must be from 0 to {2**32 - 1}, not {seed}.")


def read_statistics(mean: Statistics, std: Statistics) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Reads --mean and --std. Each is empty if it was not given."""

    def read(name: str, given: Statistics, fits: Callable[[float], bool]) -> tuple[float, ...]:
        if given is None:
            return ()
        with suppress(ValueError, TypeError, ArithmeticError):
            parts = re.split(r"[,\s]+", given.strip("()[] ")) if isinstance(given, str) else np.ravel(given)
            if (values := tuple(float(Fraction(str(part))) for part in parts)) and all(map(fits, values)):
                return values
        raise TersaError(
            f"{name} is for pixels that run from 0 to 1, as in --{name} 0.5,0.5,0.5; not {given}. Divide values that "
            "are for 0 to 255 by 255."
        )

    return read("mean", mean, lambda value: 0 <= value <= 1), read("std", std, lambda value: 0 < value <= 1)


def read_lengths(lengths: str | int | Sequence[int | str]) -> list[Size]:
    """Reads lengths such as 256,1k,1m or 40x40, and keeps each once."""
    given = str(lengths).split(",") if isinstance(lengths, str | int) else lengths
    if not 1 <= len(sizes := list(dict.fromkeys(_size(str(one)) for one in given))) <= MAX_LENGTHS:
        raise TersaError(f"Give 1 to {MAX_LENGTHS} lengths.")
    return sizes


def read_count(count: str | int) -> int:
    """Reads a count of tokens, such as 4096 or 4k."""
    if len(size := _size(str(count))) > 1:
        raise TersaError(f"{count!r} is not a count of tokens, such as 256 or 4k.")
    return size[0]


def _size(text: str) -> Size:
    if match := re.fullmatch(r"([1-9]\d{0,11})(?:([km])|[x×]([1-9]\d{0,8}))?", text.replace(" ", "").lower()):
        unit = {"k": 2**10, "m": 2**20}.get(match[2], 1)
        return (int(match[1]), int(match[3])) if match[3] else (int(match[1]) * unit,)
    raise TersaError(f"{text!r} is not a length. Give token counts as in 256 or 4k or, for layers, maps as in 40x40.")


def flag_of(keyword: str) -> str:
    """Returns the flag for a keyword."""
    return f"--{keyword.replace('_', '-')}"


def refuse_options(reason: str, **options: object) -> None:
    """Refuses the first of these options that is not None."""
    if given := [name for name, value in options.items() if value is not None]:
        raise TersaError(f"The option {given[0]} does not apply: {reason}. Leave it out.")


def read_toml(path: Path, newest: int) -> dict[str, Any]:
    """The caller puts the file's name before any message."""
    if path.stat().st_size > MAX_TOML_BYTES:
        raise TersaError(f"Such a file may hold {MAX_TOML_BYTES:,} bytes at most.")
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise TersaError("It is not UTF-8. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise TersaError(f"It is not valid TOML: {first_line(error)}.") from error
    if isinstance(version := fields.get("format_version"), int) and version > newest:
        raise TersaError(f"Its format version, {version}, is newer than this Tersa's {newest}. Upgrade Tersa.")
    return fields


def beside(folder: Path, model: str) -> str:
    """A model that a file in `folder` names: a folder from there, or else a hub id or a name."""
    local = path_from(folder, model)
    return str(local) if local.is_dir() else model


def path_from(folder: Path, path: str) -> Path:
    """Resolves a path that a file in `folder` gives."""
    return folder / os.path.expanduser(path)  # noqa: PTH111, as Path's own raises where ~name is no user


def public_name(given: object) -> str:
    """Names a model or a data set. Reports get passed around, so a folder appears without the path to it."""
    if not isinstance(given, str | os.PathLike):
        return type(given).__name__
    return Path(given).resolve().name if Path(given).exists() else os.fspath(given)
