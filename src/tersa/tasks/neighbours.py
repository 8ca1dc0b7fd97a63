"""k-NN accuracy: how well the labels of an image's nearest neighbours give its own."""

from collections.abc import Callable

import numpy as np

from tersa.data.dataset import UNLABELLED
from tersa.data.listing import Listing
from tersa.data.stream import Stream
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.measure.fidelity import unit
from tersa.measure.intervals import share_estimate, with_interval
from tersa.tasks.base import HeldOut, Row

VOTERS, TEMPERATURE = 20, 0.07  # as DINO evaluates (arXiv 2104.14294)
MAX_GALLERY = 50_000
CHUNK = 512  # queries at a time


def evaluate_neighbours(runner: Runner, listing: Listing, vector: Callable[[np.ndarray], np.ndarray]) -> Row:
    """The gallery is the training split or, if there is none, the other images."""
    labelling = listing.labelling()
    names = labelling.single()
    classes = {name: index for index, name in enumerate(sorted(set(filter(None, names))))}
    whole = listing.dataset(labelling, [classes[name] if name and len(classes) > 1 else UNLABELLED for name in names])
    scored = HeldOut(runner, listing, whole, "Keep the images in one folder per class, or list them in a labels.csv.")
    labels, queries = map(np.array, zip(*((label, vector(output)) for label, output in scored), strict=True))
    training = whole.split("train").labelled() if scored.name != "all" else None
    if training:
        training = training.subset(np.random.default_rng(0).permutation(len(training))[:MAX_GALLERY])
        outputs = runner.outputs(Stream(training.pictures, runner.spec.preprocess, "Reading the gallery"))
        known, gallery = map(np.array, zip(*((training.labels[at], vector(x)) for at, x, _ in outputs), strict=True))
    elif len(queries) < 2:
        raise TersaError("k-NN accuracy needs two labelled images or more.")
    answers = votes(queries, gallery, known) if training else votes(queries, None, labels)
    size = len(gallery) if training else len(queries) - 1
    facts = scored.facts()
    note = f"The {min(VOTERS, size)} nearest of {size:,} {'training' if training else 'other'} images vote."
    facts["notes"].insert(0, note)
    return with_interval("knn", share_estimate(answers == labels)) | {"gallery": size} | facts


def votes(queries: np.ndarray, gallery: np.ndarray | None, labels: np.ndarray) -> np.ndarray:
    """Returns each query's class. With no gallery, the other queries vote."""
    queries, answers = unit(queries), list[int]()
    known = queries if gallery is None else unit(gallery)
    for start in range(0, len(queries), CHUNK):
        similarities = queries[start : start + CHUNK] @ known.T
        if gallery is None:
            np.fill_diagonal(similarities[:, start:], -np.inf)
        for row in similarities:
            nearest = np.argpartition(-row, min(VOTERS, len(row)) - 1)[:VOTERS]
            answers.append(int(np.bincount(labels[nearest], np.exp(row[nearest] / TEMPERATURE)).argmax()))
    return np.array(answers)
