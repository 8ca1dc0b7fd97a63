"""The original's outputs, which every candidate is held against."""

from dataclasses import replace

import numpy as np
import torch

from tersa.adapt.source import Original, reproduces
from tersa.deploy.modules import original_run
from tersa.errors import TersaError
from tersa.jobs.speedup.backends.base import Backend
from tersa.jobs.speedup.images import Part
from tersa.jobs.speedup.sample import Sample
from tersa.jobs.speedup.work import Work
from tersa.models.any_spec import signature_of
from tersa.models.outputs import check_finite
from tersa.models.spec import Run
from tersa.progress import notice
from tersa.tasks.base import InferenceTask

BATCH, GPU_BATCH = 4, 32


def with_original(
    sample: Sample, model: Original, task: InferenceTask, device: torch.device, backend: Backend, work: Work
) -> Sample:
    """Gives each image the original's output, from the work folder where that has it."""

    def exact() -> Run:
        """On a CPU, the float32 export can be twice as fast as PyTorch. It stands in if it gives the same outputs."""
        notice(f"Running the original on {len(images) - known:,} images, to compare faster models with")
        if device.type != "cpu" or signature_of(model.spec):
            return original
        run, pixels = backend.build(backend.exact), images.batch(BATCH)
        return run if reproduces(torch.from_numpy(original(pixels)), torch.from_numpy(run(pixels))) else original

    images, original = sample.images, original_run(model, device)
    if known := _still_known(images, original, task, work):
        work.keeping(f"the original's outputs for {known:,} of the {len(images):,} images")
    outputs = check_outputs(images, work.outputs("original", images, exact, batch_for(device), "Running the original"))
    if np.allclose(outputs, outputs[0], rtol=1e-5, atol=0):
        raise TersaError(
            "The model gives the same output for every image, so no budget could fail. Check that its head is "
            "trained, and that the images differ."
        )
    return replace(sample, images=replace(images, original=outputs))


def _still_known(images: Part, original: Run, task: InferenceTask, work: Work) -> int:
    """How many have an output already. A sigmoid can saturate on the probe, so the least sure of them run again."""
    kept = work.known("original")
    known = [index for index, digest in enumerate(images.digests) if digest in kept]
    if again := images[sorted(known, key=lambda index: abs(kept[images.digests[index]]).max())[:BATCH]]:
        before, now = np.stack([kept[digest] for digest in again.digests]), again.outputs(original, BATCH, "")
        if not task.same_up_to_rounding(before, now):
            raise work.of_another_model()
    return len(known)


def batch_for(device: torch.device) -> int:
    """Returns the batch size at which the original runs."""
    return BATCH if device.type == "cpu" else GPU_BATCH


def check_outputs(images: Part, outputs: np.ndarray, whose: str = "The model's own") -> np.ndarray:
    """Refuses outputs that are not finite, and names the image."""
    for name, output in zip(images.names, outputs, strict=True):
        check_finite(output, f"{whose} output for {name}")
    return outputs
