"""A design as two files, which hold no code: the specs of its stages, and their weights."""

from typing import TYPE_CHECKING, Literal, Self

import safetensors.torch
import torch
from pydantic import BaseModel, Field, FiniteFloat
from torch import Tensor, nn

from tersa.adapt.source import loading, sharing_weights
from tersa.errors import TersaError
from tersa.models.build import new_network
from tersa.models.cascade import Guarded, Whole
from tersa.models.draft import Draft, Observer
from tersa.models.low_precision import halved, has_float8, join_projections, round_to_float8
from tersa.models.network_spec import NetworkSpec
from tersa.models.networks.base import Network
from tersa.models.outputs import OutputActivation
from tersa.models.preprocess import Preprocess
from tersa.models.runtime import Precision
from tersa.models.spec import DraftSpec, Spec
from tersa.models.vit import ViT

if TYPE_CHECKING:
    from tersa.targets.design import Design


class StageSpec(BaseModel, frozen=True, extra="forbid"):
    model: Spec | NetworkSpec | DraftSpec
    precision: Precision
    prefix: str  # of its weights' names. The forms of the whole model that have one type of weights share them.
    close_call: FiniteFloat | None = None
    largest_inputs: dict[str, FiniteFloat] = {}  # of the layers that run in FP8
    observed: bool = False  # whether it gives all that a draft computes, for the search

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.precision == "fp32" else torch.float16

    def built(self, weights: dict[str, Tensor], preprocess: Preprocess, device: torch.device) -> nn.Module:
        """The stage, on the device that the weights are on."""
        model = self._blank(preprocess).requires_grad_(False)
        model = model if self.precision == "fp32" else halved(model)
        model.load_state_dict({name: weights[self.prefix + name] for name in model.state_dict()}, assign=True)
        model.to(device)
        if isinstance(model, Draft):
            return (Whole(Observer(model)) if self.observed else Guarded(model)).eval()
        if isinstance(model, ViT):
            round_to_float8(join_projections(model), self.largest_inputs)
        return Whole(model, self.close_call, model.spec.task == "multilabel").requires_grad_(False).eval()

    def _blank(self, preprocess: Preprocess) -> Draft | ViT | Network:
        if isinstance(self.model, DraftSpec):
            return Draft.blank(self.model, preprocess)
        return ViT.blank(self.model) if isinstance(self.model, Spec) else new_network(self.model)


class Stages(BaseModel, frozen=True, extra="forbid"):
    format_version: Literal[1] = 1
    preprocess: Preprocess
    activation: OutputActivation | None  # that follows whichever stage answers
    stages: tuple[StageSpec, ...] = Field(min_length=1)

    @property
    def drafts(self) -> int:
        return sum(isinstance(stage.model, DraftSpec) and not stage.observed for stage in self.stages)

    def in_float32(self) -> Self:
        stages = tuple(one.model_copy(update={"precision": "fp32", "largest_inputs": {}}) for one in self.stages)
        return self.model_copy(update={"stages": stages})


def open_stages(
    described: bytes, weights: bytes, device: torch.device, accelerated: bool
) -> tuple[Stages, list[nn.Module]]:
    """From what `stage_files` gave. Unless it is `accelerated`, every stage is in float32."""
    whole, tensors = Stages.model_validate_json(described), safetensors.torch.load(weights)
    if not accelerated:
        whole = whole.in_float32()
        tensors = {name: one.float() if one.is_floating_point() else one for name, one in tensors.items()}
    if any(stage.precision == "fp8" for stage in whole.stages) and not has_float8(device):
        gpu = torch.cuda.get_device_name(device)
        raise TersaError(f"This model needs FP8, which the {gpu} lacks. Run `speedup` again, on this GPU.")
    tensors = {name: one.to(device) for name, one in tensors.items()}
    with loading("the model's stages", "Serve it with the version of timm that it was made with, or make it again."):
        return whole, [stage.built(tensors, whole.preprocess, device) for stage in whole.stages]


def stage_files(design: "Design") -> tuple[bytes, bytes]:
    """The JSON, and the weights. Those of FP8 layers are kept in float16, as a later stage may need them so."""
    stages, weights = list[StageSpec](), dict[str, Tensor]()
    for number, variant in enumerate(design.stages):
        observed, is_last = isinstance(variant.module, Observer), number == len(design.stages) - 1
        model = variant.module.draft if observed else variant.module
        kept = "fp32" if variant.precision == "fp32" else "fp16"
        stage = StageSpec(
            model=model.spec,
            precision=variant.precision,
            prefix=f"{number}/" if isinstance(model, Draft) else f"{kept}/",
            close_call=None if variant.is_draft or is_last else design.close_call,
            largest_inputs=variant.largest_inputs,
            observed=observed,
        )
        for name, weight in (model if kept == "fp32" else halved(sharing_weights(model))).state_dict().items():
            weights[stage.prefix + name] = weight.clone(memory_format=torch.contiguous_format)  # some are tied
        stages.append(stage)
    described = Stages(preprocess=design.spec.preprocess, activation=design.undone, stages=tuple(stages))
    return described.model_dump_json(indent=1).encode(), safetensors.torch.save(weights)
