"""Scenes to train a detector on, or to score one with."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tersa.data.boxes.drawn import Labels
from tersa.data.boxes.listing import BoxListing
from tersa.data.boxes.scene import Scene, scene_of
from tersa.data.classes import ClassNames
from tersa.data.examples import MAX_VALIDATION, THUMBNAIL, VALIDATION_SHARE, Examples, class_table
from tersa.data.stream import Stream, picture_digest
from tersa.errors import TersaError
from tersa.models.bit_depth import PixelRange

Scenes = list[Scene]


@dataclass
class _Reader:
    listing: BoxListing
    labels: Labels
    classes: dict[str, int]
    pixel_range: PixelRange | None
    skipped: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)

    def has_boxes(self, split: str | None) -> bool:
        return any(
            shape.label in self.classes for path in self.paths(split) for shape in self.labels.drawn[path].shapes
        )

    def paths(self, split: str | None) -> list[Path]:
        return [path for path in self.labels.drawn if split == "all" or self.labels.splits.get(path) == split]

    def scenes(self, split: str | None, limit: int | None = None) -> Scenes:
        """Reads each image once, so that a broken one is found now. The order depends on no folder and no seed."""
        if not self.has_boxes(split):
            self.labels.anomalies["Images left out as their whole split has no boxes"] += len(self.paths(split))
            return []
        paths = sorted(self.paths(split), key=lambda path: (path.name, path))
        paths = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))[:limit]]
        stream, scenes = Stream(paths, THUMBNAIL.with_range(self.pixel_range), "Reading the images"), []
        for position, picture in stream:
            path = paths[position]
            name = path.relative_to(self.listing.root).as_posix()
            scenes.append(scene_of(name, path, self.labels.drawn[path], self.classes, self.labels.anomalies))
            self.digests[name] = picture_digest(picture)
        self.skipped += stream.skipped
        self.labels.anomalies["Images skipped as unreadable"] += len(stream.skipped)
        self.labels.anomalies["Images of which only the first page or frame was read"] += len(stream.warnings)
        self.labels.anomalies["Images with no boxes"] += sum(not len(scene.boxes) for scene in scenes)
        return scenes

    def outlined(self, scenes: Scenes) -> Scenes:
        kept = [scene for scene in scenes if scene.outlined]
        self.labels.anomalies["Images left out as an object in them has no mask"] += len(scenes) - len(kept)
        return kept


def has_masks(scenes: Scenes) -> bool:
    """Whether any scene has a mask for each of its objects."""
    return any(scene.outlined and not scene.crowd.all() for scene in scenes)


def read_scenes(
    listing: BoxListing, max_images: int | None = None, masks: bool = False, pixel_range: PixelRange | None = None
) -> Examples[Scenes]:
    """Reads and splits the scenes. With `masks`, and data that has some, it drops images that lack one."""
    labels = listing.read()
    classes, index, notes = class_table(shape.label for drawn in labels.drawn.values() for shape in drawn.shapes)
    reader = _Reader(listing, labels, index, pixel_range)
    source = "train" if reader.paths("train") else None
    labels.anomalies["Images left out as they are in no split"] = len(reader.paths(None)) if source else 0
    train, validation, test = (reader.scenes(split, max_images) for split in (source, "validation", "test"))
    if masks and has_masks(train):
        train, validation, test = map(reader.outlined, (train, validation, test))
    if not _counted(validation) and _counted(train):
        count = min(max(round(VALIDATION_SHARE * len(train)), 1), MAX_VALIDATION)
        aside = {scene.name for scene in _counted(train)[1:][-count:]}
        train, validation = ([scene for scene in train if (scene.name in aside) == side] for side in (False, True))
        notes.append(f"There is no validation split, so {len(validation)} training images were set aside as one.")
    if not (_counted(train) and _counted(validation)):
        raise TersaError(f"{listing.path} needs at least two images with usable boxes, outside its test split.")
    trained = Counter(label for scene in train for label in scene.labels.tolist())
    if missing := [repr(name) for number, name in enumerate(classes) if number not in trained]:
        notes.append(f"Classes with no box to train on: {', '.join(missing[:5])}.")
    seen = {reader.digests[scene.name] for scene in train}
    copies = sum(reader.digests[scene.name] in seen for scene in (*validation, *test))
    labels.anomalies["Held-out images that are copies of training images, and so flatter the score"] = copies
    digest = hashlib.sha256(json.dumps(classes).encode())
    for number, part in enumerate((train, validation, test)):
        for scene in part:
            outlines = [o[1] if isinstance(o, tuple) else o for o in scene.outlines] if masks else None
            facts = number, reader.digests[scene.name], scene.boxes.tolist(), scene.labels.tolist(), outlines
            digest.update(json.dumps([*facts, scene.crowd.tolist()]).encode())
    test = test if _counted(test) else []
    notes = [*labels.notes, *notes]
    return Examples(classes, train, validation, test, notes, reader.skipped, digest.hexdigest(), listing.source(labels))


def read_held_out(
    listing: BoxListing, classes: Sequence[str], pixel_range: PixelRange | None = None
) -> tuple[str, Scenes, list[str], list[str], str]:
    """Reads the scenes to score. Returns the split's name, the scenes, notes, skipped images and the labels' source."""
    labels = listing.read()
    reader = _Reader(listing, labels, known_classes(labels, classes), pixel_range)
    split = next(filter(reader.has_boxes, ("test", "validation", "all")), None)
    if split is None or not _counted(scenes := reader.scenes(split)):
        raise TersaError(" ".join([*labels.notes, f"{listing.path} has no usable box of this model's classes."]))
    return split, scenes, labels.notes, reader.skipped, listing.source(labels)


def known_classes(labels: Labels, classes: Sequence[str]) -> dict[str, int]:
    """Matches the labels' names to a model's classes, and counts the boxes of the others."""
    names = Counter(shape.label for drawn in labels.drawn.values() for shape in drawn.shapes)
    # A bare number is no position here: a trained model's classes are sorted by name, whatever order its data had.
    usable, known = [name for name in names if name in classes or not name.isdecimal()], ClassNames(classes)
    index = {name: number for name in usable if (number := known.index(name)) is not None}
    unrecognised = sorted(names.keys() - index.keys())
    examples, count = ", ".join(map(repr, unrecognised[:3])), sum(names[name] for name in unrecognised)
    labels.anomalies[f"Boxes left out as the model has no class such as {examples}"] = count
    return index


def _counted(scenes: Scenes) -> Scenes:
    """Those with an object to find."""
    return [scene for scene in scenes if not scene.crowd.all()]
