"""Finds the tables of labels among a folder's files, and names those that it does not use."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from tersa.data.lookup import Lookup, folded
from tersa.data.rows import READERS, read_text
from tersa.data.splits import KEYWORDS, split_named, split_within, words_of
from tersa.data.table import ONE_HOT_TABLE, Table, TwoReadings, in_split
from tersa.errors import TersaError

SPREADSHEETS = ".xlsx", ".xls", ".ods"
TABLE_SUFFIXES = {*READERS, *SPREADSHEETS, ".json", ".mat"}
OWN_TABLE = "labels.csv"
LABEL_WORDS = {"label", "labels", "metadata", "annotations", "ground", "truth", "gt"}
OTHER_WORDS = {"list", "set", "data", "image", "images"}
CLASS_LISTS = "classes.txt", "labels.txt", "class_names.txt", "classnames.txt", "synset_words.txt", "synsets.txt"
MOST_PEEKED, PEEK_BYTES, MOST_NAMED = 200, 4000, 5


class LabelFiles:
    """`chosen` is the table that the user passed in place of the folder."""

    def __init__(self, root: Path, images: Sequence[Path], files: Sequence[Path], chosen: Path | None) -> None:
        self.root, self.images, self.chosen = root, images, chosen
        # A file that is named after an image describes that image alone.
        described = {image.with_suffix("") for image in images} if files else set()
        self.files = [file for file in files if file.with_suffix("") not in described or _is_table(file)]
        own = [file for file in self.files if file.name.casefold() == OWN_TABLE and self._beside_splits(file)]
        self.decisive = [chosen] if chosen else own  # these overrule class folders, and their faults stop the job
        self.candidates = self.decisive or [file for file in self.files if _is_table(file)]
        self.unused: dict[Path, str] = {}  # with the reason
        self._lookup = cache(self._new_lookup)

    @cached_property
    def tables(self) -> list[Table]:
        """The tables that can be read, with those for training first."""
        tables = []
        for file in sorted(self.candidates, key=lambda file: self.split_of(file) != "train"):
            try:
                tables.append(self._read(file))
            except TersaError as error:
                self._give_up(file, error)
        return tables

    @cached_property
    def labelled(self) -> list[Table]:
        """The tables that have labels. The others can still give splits."""
        tables = []
        for table in self.tables:
            try:
                if table.label_columns:
                    tables.append(table)
                elif table.header[1:] or self.decisive or not self.split_of(table.path):
                    self.unused[table.path] = "It has no column of labels. Head that column `label`."
            except TersaError as error:
                self._give_up(table.path, error)
        return tables

    def _give_up(self, file: Path, error: TersaError) -> None:
        if self.decisive or isinstance(error, TwoReadings):
            raise error
        if file.suffix.lower() != ".txt" or self._lists_images(file):
            self.unused[file] = str(error)

    def split_of(self, file: Path) -> str | None:
        """Returns the split that a table's name gives to its rows."""
        return None if self.decisive else split_within(file.stem)

    def class_list(self, table: Table) -> tuple[Path, dict[int, str]] | None:
        """The names of a table's class numbers: one on each line, perhaps after its number."""
        beside = {file for file in self.files if file.parent in (table.path.parent, self.root)}
        for file in sorted(beside - {one.path for one in self.labelled}, key=lambda file: (-len(file.parts), file)):
            if file.name.casefold() in CLASS_LISTS:
                lines = [line.strip() for line in read_text(file).split("\n") if line.strip()]
                numbered = [re.fullmatch(r"(\d{1,9})[\s:,]+(.+)", line) for line in lines]
                return file, {int(m[1]): m[2] for m in numbered if m} if all(numbered) else dict(enumerate(lines))
        return None

    def notes(self) -> list[str]:
        tables, name = self.tables, self.name
        notes = [
            f"Rows of {name(one.path)} that name no image in its folder: {one.absent}." for one in tables if one.absent
        ]
        if strange := sorted({entry.split for table in tables for entry in table.entries} - {"", *KEYWORDS}):
            notes.append(f"The table's split {strange[0]!r} is not train, val or test, so it is ignored.")
        return notes + self._unused_notes()

    def _unused_notes(self) -> list[str]:
        read = {table.path for table in self.tables}
        others = [] if self.chosen else [file for file in self.files if file not in read and file not in self.unused]
        unused = dict(self.unused)
        for file in sorted(others, key=lambda file: len(file.parts))[:MOST_PEEKED]:
            if file.suffix.lower() in READERS:
                unused |= {file: "To use it, pass it in place of the folder."} if self._lists_images(file) else {}
            elif file.suffix.lower() in SPREADSHEETS or _is_named_for_labels(file) or self._lists_images(file):
                unused[file] = "Save the labels as CSV or JSON Lines."
        notes = [f"{self.name(file)} looks like labels, but was not used. {why}" for file, why in unused.items()]
        more = [f"Other files that look like labels, and were not used: {len(notes) - MOST_NAMED}."]
        return notes[:MOST_NAMED] + more * (len(notes) > MOST_NAMED)

    def name(self, file: Path) -> str:
        return file.relative_to(self.root).as_posix()

    def _read(self, file: Path) -> Table:
        """`1.jpg` in train.csv means the one in the training folder, if the table names any image there."""
        folder = next(filter(self._images_below.__contains__, file.parents))
        if (split := self.split_of(file)) and (own := self._lookup(folder, split)).by_name:
            try:
                return Table(file, own)
            except TwoReadings:
                raise
            except TersaError:
                pass
        return Table(file, self._lookup(folder, None))

    def _new_lookup(self, folder: Path, split: str | None) -> Lookup:
        images = self._images_below[folder]
        return Lookup(folder, [image for image in images if not split or in_split(image, folder, split)])

    @cached_property
    def _images_below(self) -> dict[Path, list[Path]]:
        """For the folders that hold both images and a table, at any depth."""
        top, below = len(self.root.parts), defaultdict(list)
        folders = {folder for file in self.candidates for folder in file.parents[: len(file.parts) - top]}
        above = cache(lambda folder: folders.intersection([folder, *folder.parents]))
        for image in self.images:
            for folder in above(image.parent):
                below[folder].append(image)
        return dict(below)

    def _beside_splits(self, file: Path) -> bool:
        return file.parent == self.root or (file.parent.parent == self.root and bool(split_named(file.parent.name)))

    def _lists_images(self, file: Path) -> bool:
        """From its first lines. A note may mention an image, but a table names one on most lines."""
        with file.open(encoding="utf-8-sig", errors="replace") as text:
            lines = folded(text.read(PEEK_BYTES)).replace("\0", "").splitlines()
        cells = ({cell.strip() for cell in re.split(r'[,;|\t"/\\]', line)} | set(line.split()[:1]) for line in lines)
        naming = sum(any(cell in self._names or cell.partition(" ")[0] in self._names for cell in own) for own in cells)
        return naming > 0 and 2 * naming >= sum(map(bool, lines))

    @cached_property
    def _names(self) -> set[str]:
        return {folded(name) for image in self.images for name in (image.name, image.stem)}


def _is_table(file: Path) -> bool:
    return file.suffix.lower() in READERS and _is_named_for_labels(file)


def _is_named_for_labels(file: Path) -> bool:
    """As metadata.jsonl, trainLabels.csv and val.txt are, and sample_submission.csv is not."""
    words = set(words_of(file.stem))
    known = words & (LABEL_WORDS | KEYWORDS.keys()) and words <= LABEL_WORDS | OTHER_WORDS | KEYWORDS.keys()
    return bool(known or split_named(file.stem) or file.name.casefold() == ONE_HOT_TABLE)
