"""Any model whose one output is rows of xmin, ymin, xmax, ymax, score and class, in its input's pixels."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor, nn

from tersa.adapt.any_module import describe_module
from tersa.adapt.class_lists import read_names
from tersa.adapt.detectors.base import detector_spec
from tersa.adapt.importer import probe_pixels
from tersa.adapt.source import Original
from tersa.adapt.usage import Usage
from tersa.errors import TersaError
from tersa.models.detections import best_rows
from tersa.models.network_spec import BOX, LABEL, SCORE, USUAL_SCORE


def describe(module: nn.Module, usage: Usage) -> Original:
    """For a module of the user's own."""
    original = describe_module(module, usage)
    if not (usage.preprocess or usage.has_geometry):
        original = replace(original.stated(preprocess=original.spec.preprocess.uncropped()), transform=None)
    return reading_rows(original, () if usage.classes is None else read_names(usage.classes))


def reading_rows(original: Original, labels: Sequence[str]) -> Original:
    """Refuses a model whose output is not such rows."""
    if not gives_rows(original):
        raise TersaError(
            f"This model gives {'×'.join(map(str, original.spec.output_shape))} values per image, which are not rows "
            "of xmin, ymin, xmax, ymax, score and class. Make it give those, or leave out --task detect."
        )
    if not labels:
        raise TersaError("Nothing names the classes of this detector's boxes. Pass --classes.")
    note = "Each row is read as xmin, ymin, xmax, ymax, score and class, in the input's pixels."
    return read_by(as_rows, original, labels).noting(note)


def gives_rows(original: Original) -> bool:
    """Whether the fifth column could be a score, and the sixth a class."""
    if original.spec.output_shape[1:] != (6,):
        return False
    output = original(probe_pixels(original.spec.preprocess))
    return bool((output[..., SCORE] <= 1).all() and (output[..., LABEL] % 1 == 0).all())


def as_rows(output: Tensor) -> Tensor:
    """In order, and as many as Tersa's own."""
    return best_rows(output[..., BOX], output[..., SCORE], output[..., LABEL])


def read_by(
    read: Callable[[Tensor], Tensor], original: Original, labels: Sequence[str], min_score: float = USUAL_SCORE
) -> Original:
    """The detector whose rows `read` makes of this model's output."""
    spec = detector_spec(original.module, original.spec.preprocess, labels, min_score)
    return replace(original, spec=spec, forward=lambda module, pixels: read(original.forward(module, pixels)))
