"""Finds the image that a cell of a table names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from tersa.data.images import without_unreadable_twins

NAMESAKES = 8  # that are returned at most, as a cell is looked up for every row


class Lookup:
    """Finds files by their path or any tail of it, whatever the case, the slashes or a missing suffix."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.by_name: dict[str, list[tuple[tuple[str, ...], Path]]] = defaultdict(list)
        own_stem = set(without_unreadable_twins(files))
        for file in files:
            relative = file.relative_to(root)
            for parts in {
                _parts(str(relative)),
                _parts(str(relative.with_suffix("") if file in own_stem else relative)),
            }:
                for start in range(len(parts)):
                    self.by_name["/".join(parts[start:])].append((parts, file))

    def find(self, cell: str) -> list[Path]:
        if re.fullmatch(r"\d+\.0", cell):  # a spreadsheet's way to save the id 7
            return self._find(cell) or self._find(cell[:-2])
        return self._find(cell)

    def _find(self, cell: str) -> list[Path]:
        parts = _parts(cell)
        candidates = self.by_name.get("/".join(parts), [])
        if candidates:
            return [file for whole, file in candidates if whole == parts] or [
                file for _, file in candidates[:NAMESAKES]
            ]
        # A path from another machine ends in the whole of ours.
        for start in range(1, len(parts)):
            if found := [
                file for whole, file in self.by_name.get("/".join(parts[start:]), []) if whole == parts[start:]
            ]:
                return found
        return []


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(folded(path).replace("\\", "/")).parts


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()
