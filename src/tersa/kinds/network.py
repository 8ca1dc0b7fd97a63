"""A network of feature maps: a timm CNN, UniForm or the pixel transformer, as a classifier or a detector."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import nn

from tersa.adapt.from_cnn import import_network, is_cnn, untrained_spec
from tersa.adapt.from_timm import is_vit
from tersa.adapt.importer import bare
from tersa.deploy.runner import Runner
from tersa.errors import TersaError, Unsupported
from tersa.graph.from_network import export_network
from tersa.kinds import resolve
from tersa.kinds.base import Given, Kind
from tersa.kinds.traced import TracedKind
from tersa.measure import saliency
from tersa.measure.saliency import recorded_coefficients
from tersa.models.any_spec import exports
from tersa.models.build import new_network
from tersa.models.devices import find_device
from tersa.models.network_spec import NetworkSpec
from tersa.models.networks.base import Network, carry_over, spec_of
from tersa.models.outputs import check_finite
from tersa.models.sequence.spec import PIXEL_MODEL
from tersa.models.uniform import SIZES
from tersa.progress import notice
from tersa.report.explain import coefficient_panels
from tersa.targets.cuda.runtime import TorchRuntime


class NetworkKind(TracedKind):
    can_detect = True

    @classmethod
    def claims(cls, given: Given) -> bool:
        if isinstance(given.model, nn.Module):
            module = bare(given.model)
            return isinstance(module, Network) or is_cnn(module)
        architecture = given.hub_name.removeprefix("timm/").partition(".")[0]
        if given.manifest or architecture == PIXEL_MODEL:
            return not given.manifest or isinstance(given.spec, NetworkSpec)
        if not timm.is_model(architecture):
            architecture = str(given.config.get("architecture", ""))
        return timm.is_model(architecture) and not is_vit(architecture)

    def module(self) -> Network:
        return self._network

    @cached_property
    def _network(self) -> Network:
        network, preprocess = self.loaded, self.given.preprocess
        changes = (value for name, value in self.given.changes.items() if name not in ("weights", "preprocess"))
        if self.given.features or any(value is not None for value in changes):
            raise Unsupported("This job takes a network only as it was trained.")
        if not isinstance(network, Network):
            return import_network(network, preprocess)
        for weight in network.parameters() if network.spec.detects else ():  # it would only seem to find nothing
            check_finite(weight, "A weight of the detector")
        if preprocess is None:
            return network
        if network.spec.detects and (preprocess.crops or preprocess.letterbox):
            raise TersaError("This detector's boxes are for the whole picture, so it takes no crop and no letterbox.")
        changed = new_network(network.spec.model_copy(update={"preprocess": preprocess}))
        carry_over(network, changed)
        return changed

    def own_runner(self, batch: int | None, device: str) -> Runner:
        target = find_device(device)
        runtime = TorchRuntime.of_model(self.module(), target)
        return Runner(self.module().spec, runtime, "PyTorch fp32", batch or 1, notes=self.given.notes)

    def export(self) -> bytes | None:
        return export_network(self.module()) if exports(self.module().spec) else None

    def for_timing(self, scratch: Path) -> Kind:
        """A name is measured as `train` would save it, with no download, as no cost depends on the weights."""
        if (spec := untrained_spec(self.given.hub_name)) is None:
            return self
        notice(f"Exporting {self.name}")
        try:
            resolve(new_network(spec)).save(scratch)
        except Unsupported:  # it is timed as its own library runs it
            return self
        return resolve(scratch, for_inference=True)

    def own_saliency(self, module: Network, picture: np.ndarray, label: int | None) -> tuple[Any, np.ndarray, Any]:
        with recorded_coefficients(module) as found:
            seen = saliency.of_network(module, torch.from_numpy(module.preprocess.normalize(picture[None])), label)
        if not found:
            return seen, picture, {}
        in_use = (found[max(found)] != 0).sum((0, 2)).reshape(picture.shape[:2])
        return seen, picture, {"Atoms in use, last layer": (picture, in_use)} | coefficient_panels(found)

    def student(self) -> Network:
        base = self.to_train(pretrained=True)
        return base if isinstance(base, Network) else new_network(base.model_copy(update={"labels": None}))

    def backbone(self, pretrained: bool) -> Network | NetworkSpec:
        if spec_of(base := self.to_train(pretrained)).mixing:
            raise self.cannot_serve("a CNN")
        return base

    def to_train(self, pretrained: bool) -> Network | NetworkSpec:
        """Returns the network that training starts from or, if it has no weights, its spec."""
        if pretrained and self.given.hub_name not in (*SIZES, PIXEL_MODEL):
            return self.module()
        if (spec := untrained_spec(self.given.hub_name)) is None:
            raise TersaError("Only UniForm and timm's CNNs, given by name, train with no pretrained weights.")
        return spec.model_copy(update={"preprocess": self.given.preprocess or spec.preprocess})
