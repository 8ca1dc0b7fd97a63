"""The original's outputs, which stand in for labels."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from tersa.adapt.source import reproduces
from tersa.deploy.devices import as_run
from tersa.errors import TersaError
from tersa.jobs.speedup.backends import Backend
from tersa.jobs.speedup.sample import Part, Sample
from tersa.jobs.speedup.search import Search
from tersa.jobs.speedup.store import Store
from tersa.jobs.tasks.base import DecisionBudget
from tersa.models.finite import check_finite
from tersa.models.spec import Run
from tersa.progress import notice

BATCH = 4
NEAR_KL = 0.003  # nats; a faster model this near the original labels the draft's training images


class Reference(NamedTuple):
    search: np.ndarray
    calibration: np.ndarray
    check: np.ndarray

    def of_own_images(self, sample: Sample) -> np.ndarray:
        """Of those that a model is chosen on."""
        if sample.steered_by_crops:
            return self.check
        return np.concatenate([self.search, self.calibration]) if len(self.calibration) else self.search


def reference_outputs(original: Run, backend: Backend, sample: Sample, store: Store) -> Reference:
    @cache
    def exact() -> Run:
        """The float32 export can be twice as fast as PyTorch. It stands in if it gives the same outputs."""
        run, pixels = as_run(backend.build(backend.exact)), sample.check.batch(BATCH)
        return run if reproduces(torch.from_numpy(original(pixels)), torch.from_numpy(run(pixels))) else original

    def outputs(name: str, part: Part) -> np.ndarray:
        if not part:
            return np.empty(0)
        found = store.array(f"original {name}", lambda: part.outputs(exact(), BATCH, f"Original, {name} images"))
        if len(found) != len(part):
            raise TersaError("The earlier run split the images for another task. Start afresh, without --resume.")
        for image, output in zip(part.names, found, strict=True):
            check_finite(output, f"The model's own output for {image}")
        return found

    notice(
        f"Running the original on {len(sample.search)} images to steer by, {len(sample.calibration)} to calibrate on "
        f"and {len(sample.check)} to check with"
    )
    return Reference(*(outputs(name, getattr(sample, name)) for name in Reference._fields))


def training_outputs(search: Search, budget: DecisionBudget, training: Part) -> np.ndarray:
    """For all of the training images, of which the search's are the first."""
    if not (rest := training[len(search.images) :]):
        return search.original
    more = search.store.array(
        "original training", lambda: rest.outputs(teacher(search, budget, NEAR_KL), BATCH, "Labelling")
    )
    return np.concatenate([search.original, more])


def teacher(search: Search, budget: DecisionBudget, max_kl: float) -> Run:
    """The fastest candidate that is this near the original."""
    near = [trial for trial in search.frontier if budget.divergence(search.original, trial.outputs) <= max_kl]
    return as_run(search.backend.build(min(near, key=lambda trial: trial.time).plan))
