"""How any module's input is prepared: as the library of the model in it says, or else as is usual."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor, nn

from tersa.adapt import from_open_clip, from_timm, from_torchvision, processors
from tersa.adapt.imagenet import usual_preprocessing
from tersa.adapt.importer import probe_pixels, unwrapped
from tersa.adapt.mapping import arguments_of, first_argument
from tersa.adapt.source import STATE_IT, UNSTATED, inference
from tersa.adapt.usage import Usage
from tersa.errors import TersaError
from tersa.models.networks.base import Network
from tersa.models.preprocess import Preprocess
from tersa.models.vit import ViT

Stated = tuple[Preprocess, processors.Transform | None, tuple[str, ...]]  # with a transform to check it by, and notes


def preprocessing_of(module: nn.Module, usage: Usage) -> Stated:
    """Finds a module's preprocessing, from the user or from the models in it."""
    if usage.preprocess:
        return usage.applied(usage.preprocess), None, ()
    if not (models := _inner_models(module)):
        side = usage.image_size or getattr(module, "image_size", 224)
        usual = usual_preprocessing(side if isinstance(side, int) else 224, from_timm.input_channels(module))
        preprocess = usage.applied(usual)
        height, width = preprocess.crop
        note = f"The model {UNSTATED}, so ImageNet's usual one is assumed, at {height}×{width}. {STATE_IT}"
        return preprocess, None, (note,)
    found = [rule(model, usage) for model in map(unwrapped, models) if (rule := _preprocessing_rule(model))]
    if len({preprocess for preprocess, *_ in found}) > 1:
        names = " and ".join(type(model).__name__ for model in models[:2])
        raise TersaError(
            f"The module holds {names}, whose preprocessing differs. State its own with --resize, --crop, "
            "--interpolation, --mean and --std."
        )
    preprocess, transform, notes = found[0]
    if models[0] is not module and not from_open_clip.is_pair(module):
        inner = type(models[0]).__name__
        if not usage.has_statistics and _normalises(module, models[0], probe_pixels(preprocess)):
            raise TersaError(
                f"The module changes its pixels' values before its {inner} gets them. So it could expect that model's "
                "usual preprocessing, or normalise them itself. State its input with --mean and --std."
            )
        notes += (f"The module is assumed to take the same preprocessing as the {inner} in it. {STATE_IT}",)
    return preprocess, transform, notes


def _inner_models(module: nn.Module) -> list[Any]:
    """The outermost parts that say how their input is prepared."""
    if from_open_clip.is_pair(module):
        return [module.get_submodule("visual")]
    if _preprocessing_rule(module):
        return [module]
    return [model for child in module.children() for model in _inner_models(child)]


def _normalises(module: nn.Module, inner: nn.Module, pixels: Tensor) -> bool:
    """Resizing or mirroring them leaves their range as it was."""
    try:
        with inference(module):
            given = first_argument(arguments_of(inner, lambda: module(pixels)))
    except Exception:  # it calls only parts of that model, or fails, as the next call will say
        return False
    spread = pixels.std()
    return bool(abs(given.mean() - pixels.mean()) > spread / 4 or not 0.7 < given.std() / spread < 1.3)


def _preprocessing_rule(model: Any) -> Callable[[Any, Usage], Stated] | None:
    """That of its library, if it is one that states how its models' input is prepared."""
    if isinstance(model, Network | ViT):
        return lambda model, usage: (usage.applied(model.preprocess), None, ())
    if from_open_clip.is_tower(model):
        return from_open_clip.own_preprocessing
    if hasattr(model, "pretrained_cfg"):
        return from_timm.own_preprocessing
    if isinstance(model, transformers.PreTrainedModel):
        return lambda model, usage: processors.own_preprocessing(model.config, usage)
    if from_torchvision.is_segmenter(model):
        return from_torchvision.segmenter_preprocessing
    return from_torchvision.own_preprocessing if from_torchvision.architectures_of(model) else None
