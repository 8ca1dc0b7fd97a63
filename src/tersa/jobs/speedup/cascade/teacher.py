"""The fastest form of the original that is near enough to it for a draft to learn from."""

from dataclasses import dataclass

import numpy as np
import torch

from tersa.certify.images import ImageSet, Reference
from tersa.search.scorer import Scorer

NEAR_ENOUGH = 1.0  # of the budget; a draft's own error is several times that


@dataclass(frozen=True)
class Teacher:
    """Call it with images that only train."""

    scorer: Scorer
    reference: Reference
    device: torch.device  # where that runs

    @property
    def is_fast(self) -> bool:
        """Whether it runs on a GPU. An ONNX file never does."""
        return self.device.type != "cpu" and not self.scorer.builder.original.session

    def __call__(self, images: ImageSet) -> np.ndarray:
        rounded = self.scorer.paying if self.device.type == "cpu" else None
        if rounded and rounded.spent <= NEAR_ENOUGH:
            return self.scorer.outputs(rounded.plan, images, guiding=True)
        return self.reference(images)
