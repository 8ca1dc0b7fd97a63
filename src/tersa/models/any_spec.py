"""The spec of any image model."""

from tersa.models.network_spec import NetworkSpec
from tersa.models.spec import Spec
from tersa.models.traced_spec import Signature, TracedSpec

AnySpec = Spec | NetworkSpec | TracedSpec


def exports(spec: AnySpec) -> bool:
    """Whether the model has an ONNX file. Exported, attention over every pixel would hold its whole map."""
    return not (isinstance(spec, NetworkSpec) and (spec.head == "mask-rcnn" or spec.mixing))


def signature_of(spec: AnySpec) -> Signature | None:
    """Returns the signature of a model that came as an ONNX file."""
    return spec.signature if isinstance(spec, TracedSpec) else None
