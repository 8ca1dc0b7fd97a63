"""How much of a model Tersa can rebuild. That decides which levers it gets."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from tersa.adapt.importer import import_vit
from tersa.adapt.probabilities import in_logits
from tersa.adapt.source import FunctionModule, Original
from tersa.adapt.wrapped import Split, split_around_backbone
from tersa.certify.images import ImageSet
from tersa.deploy.result import checked_size
from tersa.deploy.targets.base import Target
from tersa.deploy.traced import trace_module
from tersa.errors import TersaError, Unsupported
from tersa.jobs.speedup.backends.base import Backend
from tersa.jobs.speedup.backends.onnx_file import OnnxBackend
from tersa.jobs.speedup.backends.traced import TracedBackend
from tersa.jobs.speedup.backends.vit import ViTBackend
from tersa.jobs.speedup.search.layers import search_layers
from tersa.jobs.speedup.search.scorer import Aim, Found, Scorer
from tersa.jobs.speedup.search.tokens import search_tokens
from tersa.kinds import Kind
from tersa.measure.operations import count_gmacs
from tersa.models.any_spec import AnySpec, signature_of
from tersa.models.outputs import OutputActivation
from tersa.models.spec import Reduction, Step, Wrapper
from tersa.models.traced_spec import Signature, TracedSpec
from tersa.models.vit import ViT
from tersa.tasks import find_task


@dataclass(frozen=True)
class Tier:
    number: int
    explanation: str
    original: Original  # a classifier's gives logits
    activation: OutputActivation | None = field(default=None, kw_only=True)  # that the user's model ends in

    def stated(self, **fields: object) -> Self:
        """Returns a copy with these fields in its spec."""
        return replace(self, original=self.original.stated(**fields))

    @property
    def spec(self) -> AnySpec:
        """The spec of the user's model, with its final activation."""
        return (self.original.stated(activation=self.activation) if self.activation else self.original).spec

    @property
    def signature(self) -> Signature | None:
        return signature_of(self.original.spec)

    @property
    def fitted(self) -> bool:
        """Whether the weights were trained with a reduction."""
        return getattr(self.original.spec, "fitted", False)

    @property
    def notes(self) -> list[str]:
        fitted = "The model was trained with its reduction, so that stays, and no other is searched for."
        return [*self.original.notes, *[fitted] * self.fitted]

    def backend(self, images: ImageSet, threads: int, target: Target) -> Backend:
        return (OnnxBackend if self.signature else TracedBackend)(self.original, images, threads, target)

    def search(self, scorer: Scorer, aim: Aim, reducer: str | None) -> Found:
        return search_layers(scorer, aim)


@dataclass(frozen=True)
class ViTTier(Tier):
    vit: ViT

    def stated(self, **fields: object) -> Self:
        vit = ViT.from_weights(self.vit.spec.model_copy(update=fields), self.vit.state_dict())
        return replace(self, original=self.original.stated(**fields), vit=vit)

    def backend(self, images: ImageSet, threads: int, target: Target) -> Backend:
        vit, whole = self.vit if self.fitted else self.vit.reduced(Reduction()), self.original.spec
        traced = whole.model_copy(update={"gmacs": count_gmacs(vit.spec)}) if isinstance(whole, TracedSpec) else None
        return ViTBackend(vit, images, threads, target, traced)

    def search(self, scorer: Scorer, aim: Aim, reducer: str | None) -> Found:
        return search_tokens(scorer, aim, reducer)


def find_tier(kind: Kind) -> Tier:
    """Imports the whole model, or else the ViT in it, or else nothing."""
    try:
        source = kind.source()
        checked_size(source.spec)
        vit = import_vit(source, copied=not kind.given.named)  # a user may go on training a live module
        return ViTTier(1, "It is imported as Tersa's own ViT, so every lever can apply.", source, vit)
    except Unsupported:
        original = kind.original()
        checked_size(original.spec)
    task = find_task(original.spec, kind.given.task)
    activation = original.spec.activation if task.drafts else None
    if activation:
        if activation.endswith("softmax") and task.classes is None:
            raise TersaError("The model ends in a softmax, which gives each image one class. Leave out --task.")
        original = in_logits(original)
    if signature_of(original.spec):
        explanation = "It is an ONNX file, which allows int8 and a draft. The new file is called in the same way."
        return Tier(3, explanation, original, activation=activation)
    try:
        if split := split_around_backbone(original):
            _check_stated(split, kind)
            explanation = f"The {split.backbone} in it is imported, so every lever can apply. The rest is traced."
            return ViTTier(2, explanation, original, _wrapped(split, original), activation=activation)
        reason = "It holds no vision transformer of a family that Tersa can import."
    except Unsupported as error:
        reason = error.cause
    explanation = f"{reason} So it is traced as a whole, which allows int8 and a draft."
    return Tier(3, explanation, original, activation=activation)


def _check_stated(split: Split, kind: Kind) -> None:
    if split.before and not (kind.given.preprocess or kind.given.has_statistics):
        raise TersaError(
            f"The module changes its input before its {split.backbone} gets it. So it could expect that backbone's "
            "usual preprocessing, or do a part of it itself. State its input with preprocess=tersa.Preprocess(...)."
        )


def _wrapped(split: Split, original: Original) -> ViT:
    def step(module: FunctionModule, shape: tuple[int, ...]) -> Step:
        run = partial(_in_float32, module)
        try:
            x = torch.zeros(1, *shape)
            return Step(run, trace_module(module, x), tuple(run(x).shape[1:]))
        except TersaError as error:
            raise Unsupported(f"The part around its {split.backbone} does not export on its own.") from error

    arch, preprocess = split.vit.spec.architecture, original.spec.preprocess
    before = step(split.before, preprocess.shape) if split.before else None
    wrapper = Wrapper(before, step(split.after, (arch.prefix + arch.patches, arch.width)))
    return ViT.from_weights(
        split.vit.spec.model_copy(update={"wrapper": wrapper, "preprocess": preprocess}), split.vit.state_dict()
    )


def _in_float32(module: nn.Module, x: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return module(x.float())
