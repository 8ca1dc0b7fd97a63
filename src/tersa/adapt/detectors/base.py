"""What the readers share."""

from collections.abc import Sequence

from torch import nn

from tersa.models.network_spec import DETECTIONS, USUAL_SCORE
from tersa.models.preprocess import Preprocess
from tersa.models.traced_spec import TracedSpec


def detector_spec(
    module: nn.Module, preprocess: Preprocess, labels: Sequence[str], min_score: float = USUAL_SCORE
) -> TracedSpec:
    """`min_score` is the one from which its own library shows a box."""
    return TracedSpec(
        traced=type(module).__name__,
        preprocess=preprocess,
        output_shape=(DETECTIONS, 6),
        labels=tuple(labels),
        task="detect",
        min_score=min_score,
        parameters=sum(weight.numel() for weight in module.parameters()),
    )
