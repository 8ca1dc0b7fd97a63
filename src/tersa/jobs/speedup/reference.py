"""The original's outputs, which every candidate is held against."""

from dataclasses import replace

import numpy as np
import torch

from tersa.adapt.source import reproduces
from tersa.deploy.devices import as_run
from tersa.errors import TersaError
from tersa.jobs.speedup.backends.base import Backend
from tersa.jobs.speedup.sample import Sample
from tersa.jobs.speedup.work import Work
from tersa.models.finite import check_finite
from tersa.models.spec import Run
from tersa.progress import notice

BATCH = 4


def with_original(sample: Sample, original: Run, backend: Backend, work: Work) -> Sample:
    def exact() -> Run:
        """The float32 export can be twice as fast as PyTorch. It stands in if it gives the same outputs."""
        notice(f"Running the original on {len(images):,} images, to compare faster models with")
        run, pixels = as_run(backend.build(backend.exact)), images.batch(BATCH)
        return run if reproduces(torch.from_numpy(original(pixels)), torch.from_numpy(run(pixels))) else original

    images = sample.images
    outputs = work.outputs("original", images, exact, BATCH, "Running the original")
    for name, output in zip(images.names, outputs, strict=True):
        check_finite(output, f"The model's own output for {name}")
    if np.allclose(outputs, outputs[0], rtol=1e-5, atol=0):
        raise TersaError(
            "The model gives the same output for every image, so no budget could fail. Check that its head is "
            "trained, and that the images differ."
        )
    return replace(sample, images=replace(images, original=outputs))
