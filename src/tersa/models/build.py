"""Any of our vision models, from its spec."""

import torch
from torch import Tensor

from tersa.models.cascade import Cascade
from tersa.models.network_spec import NetworkSpec
from tersa.models.networks.base import Classifier, Network
from tersa.models.networks.detectors import Fcos, MaskRcnn
from tersa.models.spec import Spec
from tersa.models.vit import ViT

AnyModel = ViT | Network

HEADS: dict[str, type[Network]] = {"linear": Classifier, "fcos": Fcos, "mask-rcnn": MaskRcnn}


def new_network(spec: NetworkSpec, seed: int = 0) -> Network:
    """Builds an untrained network in eval mode. The caller's random numbers stay as they were."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return HEADS[spec.head](spec).eval()


def from_weights(spec: Spec | NetworkSpec, weights: dict[str, Tensor]) -> AnyModel | Cascade:
    """Builds the model of a spec, with these weights."""
    if isinstance(spec, Spec):
        return (Cascade if spec.cascade else ViT).from_weights(spec, weights)
    network = new_network(spec)
    network.load_state_dict(weights)
    return network
