"""Lists of classes as people keep them: as lines, with or without numbers, or as a table in JSON, YAML or Python."""

import ast
import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

import yaml

from tersa.adapt.usage import Classes
from tersa.errors import TersaError, first_line

PROMPT = "a photo of a {}."
BACKGROUND = "__background__"  # torchvision's name for a class that no box has, which a list may leave out
MAX_CLASSES, MAX_BYTES = 30_000, 10_000_000
TABLE_KEYS = "id2label", "label2id", "class_to_idx", "names", "label_names", "classes", "labels", "categories"
WHOLE_NUMBER = re.compile(r"[0-9]{1,9}(\.0)?")
NUMBERED = re.compile(r"([0-9]{1,9})(\s*[:,;\t]\s*|\.\s+| +)(\S.*)")
WORDNET_ID = re.compile(r"n[0-9]{8}[ \t]+")


def read_names(classes: Classes) -> tuple[str, ...]:
    """The names of a head's outputs, in their order. Two may be the same, as in ImageNet's short names."""
    entries = _without_numbers(_entries(classes))
    return tuple(WORDNET_ID.sub("", entry, count=1).partition("\t")[0].strip() for entry in entries)


def read_prompts(classes: Classes) -> dict[str, str]:
    """Returns each name with its prompt. An entry is a name, or a name, a tab and a prompt."""
    entries = _entries(classes)
    if len(entries) > 1 and all(re.match(r"[0-9]+ *\t", entry) for entry in entries):
        raise TersaError(
            "Each class starts with a number, which could be its name or its index. List the names alone, in order."
        )
    cells = [[cell.strip() for cell in entry.split("\t", 1)] for entry in _without_numbers(entries)]
    [(name, count)] = Counter(row[0] for row in cells).most_common(1)
    if count > 1:
        raise TersaError(f"The class {name!r} is listed {count} times. Give each class a name of its own.")
    return {row[0]: row[1] if len(row) > 1 else PROMPT.format(row[0].replace("_", " ")) for row in cells}


def names_in(table: Any) -> list[str] | None:
    """Reads a list of names, or a table from their numbers or to them. That may lie under a key such as id2label."""
    if isinstance(table, Mapping):
        if key := next((key for key in TABLE_KEYS if isinstance(table.get(key), Mapping | list)), None):
            return names_in(table[key])
        if all(type(number) is int for number in table.values()):
            return _in_order([(number, name) for name, number in table.items()])
        if not all(re.fullmatch("[0-9]{1,9}", str(number)) for number in table):
            return None
        # Keras's and PyTorch's table of ImageNet has a WordNet id before each name.
        return _in_order([(int(n), name[-1] if name and isinstance(name, list) else name) for n, name in table.items()])
    is_list = isinstance(table, Sequence) and not isinstance(table, str)
    if is_list and table and all(isinstance(entry, Mapping) and entry.keys() >= {"id", "name"} for entry in table):
        return names_in({entry["id"]: entry["name"] for entry in table})
    return list(map(str, table)) if is_list and all(type(name) in (str, int) for name in table) else None


def _in_order(pairs: list[tuple[int, Any]]) -> list[str] | None:
    """The numbers must have no gap, and count from 0 or from 1."""
    numbers = sorted(number for number, _ in pairs)
    if numbers not in (list(range(len(pairs))), list(range(1, len(pairs) + 1))):
        return None
    return names_in([name for _, name in sorted(pairs)])


def _without_numbers(entries: list[str]) -> list[str]:
    """Numbers that run from 1 may begin the names, as in "1 star", unless more than a space sets them apart."""
    matches = list(filter(None, map(NUMBERED.fullmatch, entries)))
    if len(matches) < len(entries) or not any(int(match[1]) == 0 or match[2].strip(" ") for match in matches):
        return entries
    names = _in_order([(int(match[1]), match[3].strip("\"'")) for match in matches])
    return names if names and 2 * len(set(names)) > len(names) else entries


def _entries(classes: Classes) -> list[str]:
    table = _read(Path(classes)) if isinstance(classes, str | os.PathLike) else classes
    if (names := names_in(table)) is None:
        raise TersaError("The classes must be a list of names, or a table of them by numbers that have no gap.")
    entries = [name.strip() for name in names if name.strip()]
    if not 1 <= len(entries) <= MAX_CLASSES:
        raise TersaError(f"Give 1 to {MAX_CLASSES:,} classes, one on each line, not {len(entries):,}.")
    if len(entries) == 1 and "," in (name := entries[0].partition("\t")[0]):
        raise TersaError(f"{name[:60]!r} could be one class or several. Put each class on a line of its own.")
    return entries


def _read(file: Path) -> Any:
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        raise TersaError(
            f"{file} is not a file of {MAX_BYTES:,} bytes at most. After --classes, give one with a class on each line."
        )
    try:
        if "\0" in (text := file.read_text(encoding="utf-8-sig")):
            raise UnicodeError
        if file.suffix.lower() == ".json":
            return json.loads(text)
        if file.suffix.lower() in (".yaml", ".yml"):
            return yaml.load(text, yaml.BaseLoader)  # a class may be called "no"
    except UnicodeError as error:
        raise TersaError(f"{file} is not UTF-8. Save it as UTF-8.") from error
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise TersaError(f"{file} is not valid {file.suffix[1:].upper()} ({first_line(error)}).") from error
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.lstrip().startswith(("{", "[")):  # as Python prints it
            return ast.literal_eval(text.strip())
    tables = (_numbered_rows(text, delimiter) for delimiter in ",;\t" if file.suffix.lower() in (".csv", ".tsv"))
    if len(rows := max(tables, key=len, default=[])) > 1:
        return _in_order(rows)
    return text.split("\n")


def _numbered_rows(text: str, delimiter: str) -> list[tuple[int, str]]:
    """Each row's first number and first name. A title or a header lacks one."""
    found = list[tuple[int, str]]()
    with suppress(csv.Error):
        for row in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True):
            cells = list(filter(None, map(str.strip, row)))
            numbers, names = list(filter(WHOLE_NUMBER.fullmatch, cells)), filterfalse(WHOLE_NUMBER.fullmatch, cells)
            found += [(int(float(number)), name) for number, name in zip(numbers[:1], names, strict=False)]
        return found
    return []
