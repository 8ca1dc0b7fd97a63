"""A folder's boxes, as the labels of a certificate."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from tersa.data.boxes.examples import known_classes
from tersa.data.boxes.found import to_input
from tersa.data.boxes.listing import BoxListing
from tersa.data.boxes.scene import scene_of
from tersa.data.dataset import UNLABELLED, Dataset
from tersa.models.network_spec import CROWD, DETECTIONS, LABELLED
from tersa.models.preprocess import Preprocess


class TrueBoxes:
    """An image with no label file is unlabelled, as it may show objects that nobody drew. So is a split with no box."""

    def __init__(self, listing: BoxListing, classes: Sequence[str]) -> None:
        self.labels = labels = listing.read(with_background=False)
        self.classes = known_classes(labels, classes)
        usable = [
            path for path, one in labels.drawn.items() if any(shape.label in self.classes for shape in one.shapes)
        ]
        splits = set(map(labels.splits.get, usable))
        paths = list(labels.drawn) if listing.chosen else listing.image_index.images
        known = [0 if path in labels.drawn and labels.splits.get(path) in splits else UNLABELLED for path in paths]
        source = f"Labels: {known.count(0):,} of {len(paths):,} images got theirs, from {listing.formats[0]} files."
        names = [path.relative_to(listing.root).as_posix() for path in paths]
        self.dataset = Dataset(names, list(paths), list(map(labels.splits.get, paths)), known, labels.notes, source)

    def rows(self, numbers: Sequence[int], preprocess: Preprocess) -> np.ndarray:
        """Those of the images at these places in the data set, in the input's pixels. They are NaN where unknown."""
        tables = np.full((len(numbers), DETECTIONS, 6), np.nan, np.float32)
        for table, number in zip(tables, numbers, strict=True):
            if self.dataset.labels[number] == UNLABELLED:
                continue
            path = cast(Path, self.dataset.pictures[number])
            scene = scene_of("", path, self.labels.drawn[path], self.classes, Counter())
            if len(scene.boxes) <= DETECTIONS:  # or no model could give them all
                boxes, scores = to_input(scene.boxes, preprocess, scene.size), np.where(scene.crowd, CROWD, LABELLED)
                table[:] = 0
                table[: len(boxes)] = np.column_stack([boxes, scores, scene.labels])
        return tables
