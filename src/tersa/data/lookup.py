"""Finds the image that a cell of a table names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

from tersa.data.images import MAX_DEPTH, without_unreadable_twins

NUMBER = re.compile(r"0{0,30}(\d{1,30})(?:\.0)?")
NAMESAKES = 8  # that are returned at most, as a cell is looked up for every row


class Lookup:
    """Finds files by their path or any tail of it, whatever the case, the slashes or a missing suffix."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.by_name: dict[str, list[tuple[tuple[str, ...], Path]]] = defaultdict(list)
        self.by_number: dict[str, list[Path]] = defaultdict(list)  # a spreadsheet saves the id 007 as 7, or as 7.0
        self.by_path = dict[str, Path]()
        own_stem = set(without_unreadable_twins(files))
        for file in files:
            relative = file.relative_to(root)
            self.by_path[relative.as_posix()] = file
            if file in own_stem and (number := NUMBER.fullmatch(file.stem)):
                self.by_number[number[1]].append(file)
            short = relative.with_suffix("") if file in own_stem else relative
            for parts in {_parts(str(relative)), _parts(str(short))}:
                for start in range(len(parts)):
                    self.by_name["/".join(parts[start:])].append((parts, file))

    def find(self, cell: str) -> list[Path]:
        """A file's very name, as it stands or as `escaped` writes it, comes before any other match."""
        path = unquote(cell[2:], errors="surrogateescape") if cell.startswith("./") else cell
        if path in self.by_path:
            return [self.by_path[path]]
        if (found := self._find(cell)) or not (number := NUMBER.fullmatch(cell)):
            return found
        return self._find(cell.removesuffix(".0")) or self.by_number.get(number[1], [])[:NAMESAKES]

    def _find(self, cell: str) -> list[Path]:
        parts = _parts(cell)
        candidates = self.by_name.get("/".join(parts), [])
        if candidates:
            exact = [file for whole, file in candidates if whole == parts]
            return exact or [file for _, file in candidates[:NAMESAKES]]
        # A path from another machine ends in the whole of ours.
        for start in range(max(len(parts) - MAX_DEPTH - 1, 1), len(parts)):
            tail = parts[start:]
            if found := [file for whole, file in self.by_name.get("/".join(tail), []) if whole == tail]:
                return found
        return []


def escaped(path: str) -> str:
    """A cell from which `Lookup` finds just this file, whatever characters or bytes its path has."""
    plain = (char if char.isprintable() and char != "%" else quote(char, errors="surrogateescape") for char in path)
    return "./" + "".join(plain)


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(folded(path).replace("\\", "/")).parts


def folded(text: str) -> str:
    """Removes differences of case and of Unicode form."""
    return unicodedata.normalize("NFKC", text).casefold()
