"""The original's outputs, which every candidate is held against."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from tersa.adapt.running import original_batch, original_run
from tersa.adapt.source import Original
from tersa.certify.images import ImageSet
from tersa.errors import TersaError
from tersa.graph.checks import gives_the_same
from tersa.models.spec import Run
from tersa.progress import notice
from tersa.search.work import Work
from tersa.tasks.base import InferenceTask

KEY, CHECKED_IMAGES = "original", 4
WORTH_AN_EXPORT = 100  # images


@dataclass(frozen=True)
class OriginalOutputs:
    """Call it with images. It runs the original only on those that the work folder has no output for."""

    model: Original
    device: torch.device
    work: Work
    exported: Callable[[ImageSet], Run]  # the exact plan, which may stand in for the original

    def __call__(self, images: ImageSet) -> np.ndarray:
        def announced() -> Run:
            notice(f"Running the original on {len(images):,} images, to compare faster models with")
            return self._fastest(images)

        batch = original_batch(self.device)
        return self.work.outputs(KEY, images.for_the_original(), announced, batch, "Running the original")

    def _fastest(self, images: ImageSet) -> Run:
        """On a CPU, the float32 export can be twice as fast as PyTorch. It stands in if it gives the same outputs."""
        original = original_run(self.model, self.device)
        if len(images) < WORTH_AN_EXPORT or self.device.type != "cpu" or self.model.session:
            return original
        run, pixels = self.exported(images), images.batch(CHECKED_IMAGES)
        if not gives_the_same(self.model.spec, run(pixels), original(pixels)):
            return original
        return lambda x: (run if x.shape[1:] == pixels.shape[1:] else original)(x)  # the export takes only the canvas

    def check_kept(self, images: ImageSet, task: InferenceTask) -> None:
        """Refuses outputs of another model. A sigmoid can saturate on the probe, so the least sure images run again."""
        kept = self.work.known(KEY)
        if not (known := [row for row, digest in enumerate(images.digests) if digest in kept]):
            return
        again = images[sorted(known, key=lambda row: abs(kept[images.digests[row]]).max() or math.inf)[:CHECKED_IMAGES]]
        before = np.stack([kept[digest] for digest in again.digests])
        if not task.same_up_to_rounding(
            before, again.for_the_original().in_one_batch(original_run(self.model, self.device))
        ):
            raise self.work.of_another_model()
        self.work.keeping(f"the original's outputs for {len(known):,} of the {len(images):,} images")

    def check_varied(self) -> None:
        """Refuses a model that has given every image the same output."""
        first, *others = self.work.known(KEY).values()
        if all(np.allclose(output, first, rtol=1e-5, atol=0) for output in others):
            raise TersaError(
                "The model gives the same output for every image, so no budget could fail. Check that its head is "
                "trained, and that the images differ."
            )
