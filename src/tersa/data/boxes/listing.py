"""Finds box labels at a path, in whichever format, and the split of each image."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from tersa.data.boxes import coco, voc, yolo
from tersa.data.boxes.drawn import Drawn, ImageIndex, Labels, read_lines
from tersa.data.images import SUFFIXES, find_files, without_unreadable_twins
from tersa.data.splits import split_named
from tersa.errors import TersaError

SETTINGS = {".yaml", ".yml"}
CHOOSING = {".json", *SETTINGS}  # the files that may be passed in place of their folder
LABEL_SUFFIXES = {".json", ".xml", ".txt", ".names", *SETTINGS}
NOT_PHOTOS = {voc.MASKS, "SegmentationClass"}
READERS: dict[str, Callable[[list[Path], ImageIndex], Labels]] = {
    "COCO": coco.read,
    "Pascal VOC": voc.read,
    "YOLO": yolo.read,
}


class BoxListing:
    """The path is a folder, or a COCO or YOLO file that chooses among the labels in one."""

    def __init__(self, path: Path) -> None:
        self.path = self.root = path
        self.chosen = path.is_file() and path.suffix.lower() in CHOOSING
        if self.chosen:
            self.root = path.absolute().parent
            self.root = self.root.parent if self.root.name.casefold() == "annotations" else self.root
        files = [] if self.root.is_file() else find_files(self.root, SUFFIXES | LABEL_SUFFIXES)
        settings = [path.absolute()] if self.chosen else [file for file in files if file.parent == self.root]
        settings = [file for file in settings if file.suffix.lower() in SETTINGS and file.is_file()]
        has_images = any(file.suffix.lower() in SUFFIXES for file in files)
        # A folder that holds images is the data itself, wherever an older copy of it may lie.
        stated = yolo.stated_root(settings, has_images) if self.chosen or not has_images else None
        if stated and stated != self.root.resolve():
            self.root, files = stated, list(dict.fromkeys([*settings, *find_files(stated, SUFFIXES | LABEL_SUFFIXES)]))
        images = [file for file in files if file.suffix.lower() in SUFFIXES and file.parent.name not in NOT_PHOTOS]
        self.image_index = ImageIndex(self.root, without_unreadable_twins(images))
        self.files = [file for file in files if file.suffix.lower() in LABEL_SUFFIXES and file.is_file()]
        if self.chosen:
            texts = [file for file in self.files if file.suffix.lower() in (".txt", ".names")]
            self.files = [path.absolute(), *(texts if path.suffix.lower() in SETTINGS else [])]

    def __bool__(self) -> bool:
        """Whether the path is meant to give boxes."""
        return self.chosen or bool(self.formats)

    @cached_property
    def formats(self) -> list[str]:
        """The formats that are here. The first is read."""
        found = {
            "COCO": coco.label_files(self.files, self.image_index),
            "Pascal VOC": any(map(voc.looks_like_voc, voc.label_files(self.files, self.image_index))),
            "YOLO": any(map(yolo.has_numbers, yolo.label_files(self.files, self.image_index))),
        }
        return [name for name, files in found.items() if files]

    def read(self, with_background: bool = True) -> Labels:
        """Every image with its labels, even if it has none, and its split if it has one.

        `with_background` says that an image with no label file shows no object.
        """
        if not self.formats:
            raise TersaError(
                f"{self.path} has no boxes. A detector needs one folder with the images and their labels in it: Pascal "
                "VOC XML files, COCO JSON, or YOLO text files."
            )
        labels = READERS[self.formats[0]](self.files, self.image_index)
        if not labels.drawn:
            raise TersaError(
                " ".join(labels.notes)
                + f" No label in {self.path} matches an image there. Pass the folder that holds both."
            )
        if with_background and self.formats[0] != "COCO":  # which lists its images; the others write no empty file
            folders = {image.parent for image in labels.drawn}
            for image in self.image_index.images:
                if image not in labels.drawn and image.parent in folders:
                    labels.drawn[image] = Drawn([])
                    labels.anomalies["Images with no label file, taken to show no objects"] += 1
        if with_background and not self.chosen:
            uncovered = len(self.image_index.images) - len(labels.drawn)
            labels.anomalies["Images left out as no labels cover them"] = uncovered
        labels.anomalies[f"Other formats here, left unread for the {self.formats[0]} labels"] = len(self.formats) - 1
        by_folder = {image: split for image in self.image_index.images if (split := self._folder_split(image))}
        labels.splits = by_folder | self._listed_splits() | labels.splits
        return labels

    def source(self, labels: Labels) -> str:
        count = sum(bool(drawn.shapes) for drawn in labels.drawn.values())
        images, folder = len(self.image_index.images), self.root.resolve().name
        return f"Labels: {count:,} of {images:,} images got boxes, from {self.formats[0]} files in {folder}."

    def _folder_split(self, image: Path) -> str | None:
        return next(filter(None, map(split_named, image.relative_to(self.root).parts[:-1])), None)

    def _listed_splits(self) -> dict[Path, str]:
        """From train.txt, val.txt and test.txt. VOC has several sets of them, and those for detection are in Main."""
        order = {"trainval": 0, "train": 1, "validation": 2, "test": 3}
        named = [(split_named(f.stem) or f.stem.lower(), f) for f in self.files if f.suffix.lower() == ".txt"]
        lists = [(split, file) for split, file in named if split in order and file not in self.image_index]
        lists = [(split, file) for split, file in lists if file.parent.name == "Main"] or lists
        splits = {}
        for split, file in sorted(lists, key=lambda pair: order[pair[0]]):
            for _, line in read_lines(file):
                if image := self.image_index.find(file.parent, line):
                    splits[image] = split.replace("trainval", "train")
        return splits
