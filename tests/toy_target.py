"""A whole target in one file, with no ONNX in it: weights and a spec, served by PyTorch."""

import safetensors.torch
import torch

from tersa.models.devices import as_run
from tersa.models.runtime import Runtime
from tersa.models.spec import Spec
from tersa.models.vit import ViT
from tersa.targets.base import Target


class Eager(Target):
    name, runtime, files = "eager", "PyTorch", ("eager.json", "eager.safetensors")
    levers = "tersa.levers.shortcut:Shortcut", "tersa.levers.tokens:TokenReduction"
    takes_traced = False

    def version(self):
        return torch.__version__

    def build(self, design):
        [vit] = (stage.module for stage in design.stages)
        contents = vit.spec.model_dump_json().encode(), safetensors.torch.save(vit.state_dict())
        return dict(zip(self.files, contents, strict=True))

    def open(self, files, threads, cascade=False, workers=1):
        spec, weights = (files[name] for name in self.files)
        return EagerRuntime(ViT.from_weights(Spec.model_validate_json(spec), safetensors.torch.load(weights)))

    def recipe(self, folder, cascade, input_name="pixel_values"):
        return f"outputs = tersa.load({folder!r})(pixels)"


class EagerRuntime(Runtime):
    name = "PyTorch"

    def __init__(self, vit):
        self.run = as_run(vit)

    def outputs(self, pixels):
        return [self.run(pixels)]
