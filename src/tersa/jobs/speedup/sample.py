"""The images of one search: one part to steer by, and one that only the final check sees."""

import os
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from tersa.data.dataset import UNLABELLED, Dataset, Listing
from tersa.data.images import find_images
from tersa.data.samples import sample_crops
from tersa.data.stream import Picture, Stream, picture_digest
from tersa.errors import TersaError
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Run, Spec
from tersa.progress import track

Images = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Image.Image] | None

MAX_SEARCH, MAX_CHECK = 256, 384  # however many there are, so that time and memory stay bounded
FEWEST_TO_SPLIT = 48  # with fewer, sample photos steer and all of the user's go to the check
FEWEST_TO_JUDGE = 100
SAMPLE_CROPS = 128
MAX_SPARE = 20_000


@dataclass(frozen=True)
class Part:
    names: list[str]
    pictures: list[np.ndarray]  # (H, W, 3) uint8
    labels: np.ndarray
    preprocess: Preprocess

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, span: slice) -> "Part":
        return Part(self.names[span], self.pictures[span], self.labels[span], self.preprocess)

    def batch(self, size: int, start: int = 0) -> np.ndarray:
        """Exactly `size` images, going round again if they run out."""
        return self.preprocess.normalize(np.stack([self.pictures[(start + i) % len(self)] for i in range(size)]))

    def batches(self, size: int, title: str) -> Iterator[np.ndarray]:
        return (self.batch(min(size, len(self) - start), start) for start in track(range(0, len(self), size), title))

    def outputs(self, run: Run, batch: int, title: str) -> np.ndarray:
        return np.concatenate([run(pixels) for pixels in self.batches(batch, title)])


@dataclass(frozen=True)
class Sample:
    search: Part
    check: Part
    own: bool  # whether the check's images are the user's
    borrowed: bool  # whether the search's are sample photos
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    spare: list[Picture] = field(default_factory=list)  # to distil on; in neither part, and no copy of one that is


def draw_sample(images: Images | Listing, spec: Spec, seed: int, with_spare: bool = False) -> Sample:
    if images is None:
        crops = _crops(spec.preprocess)
        note = (
            "No images were given, so crops of a few sample photos stood in, and the accuracy figure is only "
            "indicative. Pass a folder of your own images before you rely on it."
        )
        return Sample(crops[: SAMPLE_CROPS // 2], crops[SAMPLE_CROPS // 2 :], False, True, [note])
    listed, training = _listed(images, spec)
    names, pictures, labels, notes = listed.names, listed.pictures, listed.labels, listed.notes
    # Twice what is needed, so that broken files and copies can be made up for.
    shuffled = np.random.default_rng(seed).permutation(len(names))
    order = shuffled[: 2 * (MAX_SEARCH + MAX_CHECK)]
    stream = Stream([pictures[index] for index in order], spec.preprocess)
    distinct: dict[str, tuple[int, np.ndarray]] = {}  # a copy of a search image would not be unseen
    copies = 0
    for position, picture in stream:
        digest = picture_digest(picture)
        copies += digest in distinct
        distinct.setdefault(digest, (order[position], picture))
        if len(distinct) == MAX_SEARCH + MAX_CHECK:
            break
    chosen = [index for index, _ in distinct.values()]
    whole = Part(
        [names[i] for i in chosen], [p for _, p in distinct.values()], np.array(labels)[chosen], spec.preprocess
    )
    if stream.skipped:
        notes.append(f"Images skipped as unreadable: {len(stream.skipped)}.")
    if copies:
        notes.append(f"Images left out as copies of others: {copies}.")
    if borrowed := len(whole) < FEWEST_TO_SPLIT:
        search, check = _crops(spec.preprocess), whole
        notes.append("Crops of sample photos steered the search, so that all of your images could go to the check.")
    else:
        cut = min(len(whole) // 2, MAX_SEARCH)
        search, check = whole[:cut], whole[cut:]
    if len(check) < FEWEST_TO_JUDGE:
        notes.append(
            f"Too few images to judge accuracy: the check had {len(check)}. Pass at least {2 * FEWEST_TO_JUDGE}, "
            "or better 500; they need no labels."
        )
    rest = [*(pictures[index] for index in shuffled[position + 1 :]), *training] if with_spare else []
    spare = _spare(rest, distinct.keys(), spec.preprocess, seed) if rest else []
    return Sample(search, check, True, borrowed, notes, stream.skipped, spare)


def _spare(pictures: list[Picture], taken: Container[str], preprocess: Preprocess, seed: int) -> list[Picture]:
    drawn = [pictures[index] for index in np.random.default_rng(seed).permutation(len(pictures))[:MAX_SPARE]]
    try:
        return [
            drawn[position] for position, picture in Stream(drawn, preprocess) if picture_digest(picture) not in taken
        ]
    except TersaError:  # none can be read
        return []


def _listed(images: Images | Listing, spec: Spec) -> tuple[Dataset, list[Picture]]:
    """What to draw from; and the training split, if that is left out of it."""
    if isinstance(images, Listing):
        dataset = images.matched(spec.labels)
        notes, validation = list(dataset.notes), dataset.split("validation")
        training: list[Picture] = []
        if len(validation) >= 2 * FEWEST_TO_JUDGE:
            dataset, training = validation, dataset.split("train").pictures
            notes.append("Only the validation split was used: a model is surer of what it was trained on.")
        elif dataset.split("train"):
            notes.append(
                "Training images were used. If the model was trained on them, the drop on new ones may be larger."
            )
        return replace(dataset, notes=notes), training
    pictures: list[Picture] = []
    for image in images if isinstance(images, Iterable) else [images]:
        if not isinstance(image, Image.Image | str | os.PathLike):
            raise TersaError(
                f"Images must be a folder, or a list of paths or PIL images, not of {type(image).__name__}."
            )
        pictures += [image] if isinstance(image, Image.Image) else find_images(Path(image))
    if not pictures:
        raise TersaError("The list of images is empty. Pass some, or None to use sample photos.")
    names = [picture.name if isinstance(picture, Path) else f"image {index}" for index, picture in enumerate(pictures)]
    return Dataset(names, pictures, [None] * len(names), [UNLABELLED] * len(names), []), []


def _crops(preprocess: Preprocess) -> Part:
    crops = sample_crops(SAMPLE_CROPS)
    return Part(
        list(crops), [preprocess.fit(crop) for crop in crops.values()], np.full(len(crops), UNLABELLED), preprocess
    )
