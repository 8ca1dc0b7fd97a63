"""The images of one search: a part to steer by and learn from, one to calibrate on, and one for the final check."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from tersa.data.dataset import UNLABELLED, Dataset
from tersa.data.images import Pictures, find_images, given_pictures
from tersa.data.listing import Listing
from tersa.data.samples import sample_crops
from tersa.data.spool import Spool, Spooled
from tersa.data.stream import Stream, picture_digest, reading_notes
from tersa.errors import TersaError
from tersa.jobs.tasks import find_task
from tersa.jobs.tasks.base import InferenceTask
from tersa.models.any_spec import AnySpec
from tersa.models.picture import Picture
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Run
from tersa.progress import track

Images = Pictures | None

# However many images there are, so that the time stays bounded.
MAX_SEARCH, MAX_TRAINING, MAX_CALIBRATION, MAX_CHECK = 256, 1536, 448, 384
FEWEST_TO_SPLIT = 48  # with fewer, sample photos steer and all of the user's go to the check
FEWEST_TO_CHECK = 100
FEWEST_TO_DRAFT = 300
SAMPLE_CROPS = 128


@dataclass(frozen=True)
class Part:
    names: list[str]
    pictures: Sequence[np.ndarray]  # (H, W, 3) uint8
    labels: np.ndarray
    preprocess: Preprocess
    scored: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda _, outputs: outputs  # as `InferenceTask.scored`

    @classmethod
    def of(cls, pictures: Sequence[np.ndarray], preprocess: Preprocess) -> Self:
        """With no names and no labels."""
        return cls([""] * len(pictures), pictures, np.full(len(pictures), UNLABELLED, np.int64), preprocess)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, span: slice) -> "Part":
        return replace(self, names=self.names[span], pictures=self.pictures[span], labels=self.labels[span])

    def batch(self, size: int, start: int = 0) -> np.ndarray:
        """Exactly `size` images, going round again if they run out."""
        return self.preprocess.normalize(np.stack([self.pictures[(start + i) % len(self)] for i in range(size)]))

    def batches(self, size: int, title: str) -> Iterator[np.ndarray]:
        return (self.batch(min(size, len(self) - start), start) for start in track(range(0, len(self), size), title))

    def outputs(self, run: Run, batch: int, title: str) -> np.ndarray:
        return np.concatenate([self.scored(pixels, run(pixels)) for pixels in self.batches(batch, title)])

    def subset(self, indices: Sequence[int]) -> "Part":
        names, pictures = [self.names[index] for index in indices], [self.pictures[index] for index in indices]
        return replace(self, names=names, pictures=pictures, labels=self.labels[list(indices)])


@dataclass(frozen=True)
class Sample:
    training: Part  # for a draft to learn from; the first of them also steer the search
    calibration: Part  # sets a draft's threshold; empty if images are too few, or the task has no drafts
    check: Part
    own: bool  # whether the check's images are the user's
    digest: str  # of all the pictures and labels
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    label_source: str = ""
    steered_by_crops: bool = False

    @property
    def search(self) -> Part:
        return self.training[: MAX_SEARCH if not self.calibration else MAX_SEARCH * 3 // 4]

    def unlabelled(self) -> "Sample":
        training, calibration, check = (
            replace(part, labels=np.full(len(part), UNLABELLED))
            for part in (self.training, self.calibration, self.check)
        )
        return replace(self, training=training, calibration=calibration, check=check)


def draw_sample(images: Images | Listing, spec: AnySpec, seed: int, calibrated: bool = True) -> Sample:
    task = find_task(spec)
    calibrated = calibrated and task.drafts
    if images is None:
        crops = _crops(task)
        note = (
            "No images were given, so the model is changed only mildly. Sample photos guide the search, but they are "
            "only indicative, so no accuracy is quoted. Pass a folder of your own images before you rely on the model."
        )
        return Sample(
            crops[: SAMPLE_CROPS // 2], crops[:0], crops[SAMPLE_CROPS // 2 :], False, "", [note], steered_by_crops=True
        )
    listed, extra = _listed(images, task.classes)
    reader, notes = _Reader(task, seed), listed.notes
    whole = reader.read(listed, MAX_CHECK + (MAX_CALIBRATION + MAX_TRAINING if calibrated else MAX_SEARCH))
    count, calibration = len(whole), whole[:0]
    if count < FEWEST_TO_SPLIT:
        training, check = _crops(task), whole
        notes.append(
            "Sample photos guide the search, so that all of your images can check it. So the model is changed only "
            "mildly."
        )
    elif not calibrated or count < FEWEST_TO_DRAFT:
        cut = min(count // 2, MAX_SEARCH)
        training, check = whole[:cut], whole[cut:]
    else:
        checked = min(max(count // 5, FEWEST_TO_CHECK), MAX_CHECK)
        held_out = checked + min(2 * count // 5, MAX_CALIBRATION)
        check, calibration = whole[:checked], whole[checked:held_out]
        if extra and count - held_out < MAX_TRAINING:
            with contextlib.suppress(TersaError):  # none of them can be read
                whole = reader.read(extra, held_out + MAX_TRAINING)
        training = whole[held_out:][:MAX_TRAINING]
    notes += reading_notes(reader.skipped, reader.warnings)
    if reader.copies:
        notes.append(f"Images left out as copies of others: {reader.copies}.")
    if len(check) < FEWEST_TO_CHECK:
        notes.append(
            f"Too few images to judge accuracy: the check had {len(check)}. Pass at least {2 * FEWEST_TO_CHECK}, "
            "or better 1,000; they need no labels."
        )
    digest = hashlib.sha256(json.dumps(list(reader.labels.items())).encode()).hexdigest()
    return Sample(
        training, calibration, check, True, digest, notes, reader.skipped, listed.source, count < FEWEST_TO_SPLIT
    )


class _Reader:
    """Reads pictures in a random order. A copy counts once, as it would not be unseen."""

    def __init__(self, task: InferenceTask, seed: int) -> None:
        self.preprocess, self.scored, self.seed = task.spec.preprocess, task.scored, seed
        self.spool = Spool(self.preprocess.crop, self.preprocess.layers)
        self.names, self.skipped, self.warnings, self.copies = list[str](), list[str](), list[str](), 0
        self.labels: dict[str, int] = {}  # by the picture's digest

    def read(self, dataset: Dataset, total: int) -> Part:
        """All that it has read so far, which is `total` pictures at most."""
        # Twice what is needed, so that broken files and copies can be made up for.
        drawn = dataset.subset(np.random.default_rng(self.seed).permutation(len(dataset))[: 2 * total])
        stream = Stream(drawn.pictures, self.preprocess)
        for position, picture in stream:
            if (digest := picture_digest(picture)) in self.labels:
                self.copies += 1
                continue
            self.labels[digest] = int(drawn.labels[position])
            self.names.append(drawn.names[position])
            self.spool.append(picture)
            if len(self.names) == total:
                break
        self.skipped += stream.skipped
        self.warnings += stream.warnings
        pictures = Spooled(self.spool, range(len(self.names)))
        return Part(
            list(self.names), pictures, np.array(list(self.labels.values()), np.int64), self.preprocess, self.scored
        )


def _listed(images: Pictures | Listing, classes: Sequence[str] | None) -> tuple[Dataset, Dataset | None]:
    """What to draw from; and the training split, if that is left out of it."""
    if isinstance(images, Listing):
        dataset = images.matched(classes)
        notes, validation = list(dataset.notes), dataset.split("validation")
        training = None
        if len(validation) >= 2 * FEWEST_TO_CHECK:
            dataset, training = validation, dataset.split("train")
            notes.append("Accuracy is from the validation split only: a model is surer of what it was trained on.")
        elif dataset.split("train"):
            notes.append(
                "Training images were used. If the model was trained on them, the drop on new ones may be larger."
            )
        return replace(dataset, notes=notes), training
    pictures: list[Picture] = []
    for image in given_pictures(images):
        pictures += find_images(image) if isinstance(image, Path) else [image]
    if not pictures:
        raise TersaError("The list of images is empty. Pass some, or None to use sample photos.")
    names = [picture.name if isinstance(picture, Path) else f"image {index}" for index, picture in enumerate(pictures)]
    return Dataset(names, pictures, [None] * len(names), [UNLABELLED] * len(names), []), None


def _crops(task: InferenceTask) -> Part:
    crops, preprocess = sample_crops(SAMPLE_CROPS), task.spec.preprocess
    pictures = list(map(preprocess.from_rgb, crops.values()))
    return Part(list(crops), pictures, np.full(len(crops), UNLABELLED), preprocess, task.scored)
