"""Labelled images to train on: their classes, and the parts to train, validate and test with."""

import hashlib
import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from tersa.data.classes import class_key
from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.listing import Listing
from tersa.data.splits import SPLITS
from tersa.data.stream import Stream, picture_digest, reading_notes
from tersa.errors import TersaError
from tersa.models.bit_depth import PixelRange
from tersa.models.preprocess import Preprocess

Part = TypeVar("Part", bound=Sized)

VALIDATION_SHARE, MAX_VALIDATION = 0.15, 5000
MAX_CLASSES = 100_000
THUMBNAIL = Preprocess(
    resize=(32, 32), crop=(32, 32), interpolation="box", mean=(0, 0, 0), std=(1, 1, 1), reduced_decoding=True
)


@dataclass(frozen=True)
class Examples(Generic[Part]):
    classes: tuple[str, ...]
    train: Part
    validation: Part
    test: Part  # may be empty
    notes: list[str]
    skipped: list[str]
    digest: str  # changes with any picture, label or split
    source: str  # a sentence on where the labels came from

    @property
    def held_out(self) -> tuple[str, Part]:
        return ("test", self.test) if self.test else ("validation", self.validation)


def read_examples(
    path: Path, max_images: int | None = None, pixel_range: PixelRange | None = None
) -> Examples[Dataset]:
    """Reads every image once, so that a broken one is found now. The split depends on no seed."""
    listing = Listing(path)
    classes, whole = _with_classes(listing)
    notes, skipped, warnings = list(whole.notes), list[str](), list[str]()
    parts, digests = {}, dict[str, str]()
    for name, part in _parts(whole, notes).items():
        parts[name] = part = part.subset(_balanced_order(part.labels)[:max_images])
        if part:
            stream = Stream(part.pictures, THUMBNAIL.with_range(pixel_range), f"Reading the {name} images")
            read = {position: picture_digest(picture) for position, picture in stream}
            parts[name] = part.subset(read)
            digests |= {part.names[position]: digest for position, digest in read.items()}
            skipped += stream.skipped
            warnings += stream.warnings
    notes += reading_notes(skipped, warnings)
    train, validation, test = parts.values()
    if missing := sorted(set(range(len(classes))) - set(train.labels)):
        names = ", ".join(repr(classes[index]) for index in missing[:5])
        cure = "Raise --max-images." if max_images and max_images < len(classes) else "Add some, or remove them."
        raise TersaError(f"These classes of {path} have no images to train on: {names}. {cure}")
    if not validation:
        train, validation = _split_off(train, digests)
        notes.append(f"There is no validation split, so {len(validation)} training images were set aside as one.")
    seen = {digests[name] for name in train.names}
    if copies := sum(digests[name] in seen for name in (*validation.names, *test.names)):
        notes.append(f"Held-out images that are copies of training images, and so flatter the accuracy: {copies}.")
    contents = [[[digests[name] for name in part.names], part.labels] for part in (train, validation, test)]
    digest = hashlib.sha256(json.dumps([classes, contents]).encode()).hexdigest()
    return Examples(classes, train, validation, test, notes, skipped, digest, whole.source)


def _with_classes(listing: Listing) -> tuple[tuple[str, ...], Dataset]:
    labelling = listing.labelling()
    names = labelling.single()
    classes, index, merged = class_table(filter(None, names))
    keys = [class_key(name) for name in classes]
    if "train" in keys and SPLITS.keys() >= set(keys):
        classes = ()  # these name splits, and no label stands beside them
    if len(classes) < 2:
        found = f"only one class, {classes[0]!r}" if classes else "no labels"
        raise TersaError(
            " ".join([*listing.dataset(labelling, []).notes, f"{listing.path} has {found}."])
            + " A classifier needs two or more: keep the images in one folder per class, or list them in a labels.csv."
        )
    notes = merged + [
        f"{key!r} was taken as a class. As a split, it needs class folders." for key in keys if key in SPLITS
    ]
    if None in names:
        notes.append(f"Images left out as they have no label: {names.count(None)}.")
    labels = [index[name] if name else UNLABELLED for name in names]
    return classes, listing.dataset(labelling, labels, notes).labelled()


def class_table(names: Iterable[str]) -> tuple[tuple[str, ...], dict[str, int], list[str]]:
    """The classes in order, the class of each spelling, and notes on spellings that were taken as one."""
    spellings: dict[str, list[str]] = defaultdict(list)  # the commonest first
    for name, _ in Counter(names).most_common():
        spellings[class_key(name)].append(name)
    if len(spellings) > MAX_CLASSES:
        raise TersaError(f"The data has {len(spellings):,} classes, and the limit is {MAX_CLASSES:,}.")
    keys = sorted(spellings, key=lambda key: (0, len(key), key) if key.isdecimal() else (1, 0, key))
    classes = tuple(key if key.isdecimal() else unicodedata.normalize("NFC", spellings[key][0]) for key in keys)
    index = {name: number for number, key in enumerate(keys) for name in spellings[key]}
    merged = [" and ".join(map(repr, same)) for same in spellings.values() if len(same) > 1]
    return classes, index, [f"{same} were taken as one class." for same in merged[:5]]


def _parts(whole: Dataset, notes: list[str]) -> dict[str, Dataset]:
    train, loose = whole.split("train"), whole.split(None)
    if train and loose:
        notes.append(f"Images left out as they are in no split: {len(loose)}.")
    return {"training": train or loose, "validation": whole.split("validation"), "test": whole.split("test")}


def _balanced_order(labels: list[int]) -> list[int]:
    """A shuffle whose every beginning has one of each class, and then the classes in proportion."""
    counts, seen = Counter(labels), Counter[int]()
    places = {}
    for index in np.random.default_rng(0).permutation(len(labels)).tolist():
        places[index] = seen[labels[index]] / counts[labels[index]]
        seen[labels[index]] += 1
    return sorted(places, key=places.__getitem__)


def _split_off(whole: Dataset, digests: dict[str, str]) -> tuple[Dataset, Dataset]:
    """Takes validation from the end of a balanced order. No class loses its last image, and no copy is parted."""
    copies, left = Counter(digests[name] for name in whole.names), Counter(whole.labels)
    wanted = min(max(round(VALIDATION_SHARE * len(whole)), len(left)), MAX_VALIDATION)
    chosen: set[int] = set()
    for index in reversed(range(len(whole))):
        if len(chosen) < wanted and left[whole.labels[index]] > 1 and copies[digests[whole.names[index]]] == 1:
            chosen.add(index)
            left[whole.labels[index]] -= 1
    if not chosen:
        raise TersaError("No class has two different images, so none can be set aside to validate with. Add more.")
    return whole.subset(index for index in range(len(whole)) if index not in chosen), whole.subset(sorted(chosen))
