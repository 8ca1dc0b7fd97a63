"""Imports a supported model into our ViT, and refuses it if the two disagree."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torchvision
import transformers
from pydantic import ValidationError
from torch import nn

from tersa.adapt import from_timm, from_torchvision, timm_vit, transformers_vit
from tersa.adapt.adapters import merged
from tersa.adapt.mapping import unpooled
from tersa.adapt.processors import IRREPRODUCIBLE, agrees, probe_picture
from tersa.adapt.source import SUPPORTED, Original, Source, reproduces, unsupported
from tersa.adapt.usage import Usage
from tersa.errors import TersaError, Unsupported, first_line
from tersa.models.cascade import Cascade
from tersa.models.checked import first_problem
from tersa.models.preprocess import Preprocess
from tersa.models.rebuild import rebuilt, with_input
from tersa.models.spec import Architecture
from tersa.models.vit import ViT

AS_TRAINED = Usage()


def _ours(vit: ViT, usage: Usage) -> Source:
    spec = vit.spec.model_copy(update={"preprocess": usage.applied(vit.preprocess)})
    resized = spec.preprocess.crop != vit.preprocess.crop
    if (resized or (usage.features and spec.architecture.pools)) and spec.fitted:
        raise TersaError(
            "This model's weights are fitted to its reduction or its attention, so its size and its output must stay."
        )
    if usage.features:
        arch = Architecture(**unpooled(spec.architecture.model_dump()))
        spec = spec.model_copy(update={"architecture": arch, "labels": None, "task": "features"})
    spec = with_input(spec, spec.preprocess) if resized else spec
    if spec.architecture != vit.spec.architecture:
        vit = rebuilt(vit, spec)[0]
    parts = dict(vit.named_modules())
    return Source(library="tersa", module=vit, spec=spec, weights=vit.state_dict, parts=parts)


IMPORTERS = {
    ViT: _ours,
    transformers.PreTrainedModel: transformers_vit.describe,
    torchvision.models.VisionTransformer: from_torchvision.describe,
    **dict.fromkeys(from_timm.VITS, timm_vit.describe),
}


def is_known(module: nn.Module) -> bool:
    """Whether it is of a class that an importer takes."""
    if isinstance(module, transformers.PreTrainedModel):
        return transformers_vit.known_class(module) is not None
    return isinstance(module, tuple(IMPORTERS))


def describe(module: nn.Module, usage: Usage = AS_TRAINED) -> Source:
    """The model as its own library runs it, in float32 on the CPU. A live module is never changed."""
    module = unwrapped(module)
    for kind, importer in IMPORTERS.items():
        if isinstance(module, kind):
            with _known(module):
                return importer(module, usage)
    raise unsupported(type(module).__name__)


@contextmanager
def _known(module: nn.Module) -> Iterator[None]:
    """A model that was changed, or is a rare form of its family, fails somewhere along the way."""
    try:
        yield
    except TersaError:
        raise
    except ValidationError as error:
        raise unsupported(f"This {type(module).__name__} ({first_problem(error)})") from error
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise unsupported(f"This form of {type(module).__name__} ({first_line(error)})") from error


def bare(module: nn.Module) -> nn.Module:
    """Takes a model out of the wrappers that only say how it is run."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)  # torch.compile's wrapper
    module = from_timm.out_of_wrapper(module) if hasattr(module, "timm_model") else module
    return module.fallback if isinstance(module, Cascade) else module  # which has the original's weights


def unwrapped(module: nn.Module) -> nn.Module:
    """The model itself or, if that is not in float32 on the CPU or has adapters, a copy that is plain."""
    module = bare(merged(bare(module)))
    if any(p.dtype != torch.float32 or p.device.type != "cpu" for p in module.parameters()):
        return copy.deepcopy(module).to("cpu", torch.float32)
    return module


def checked_preprocessing(original: Original) -> torch.Tensor:
    """Two test pictures as our preprocessing gives them, once that agrees with the model's own."""
    if original.transform and not agrees(original.spec.preprocess, original.transform(probe_picture())):
        raise TersaError(IRREPRODUCIBLE)
    return probe_pixels(original.spec.preprocess)


def probe_pixels(preprocess: Preprocess) -> torch.Tensor:
    """Returns a batch of two test pictures."""
    pixels = torch.from_numpy(preprocess.normalize(preprocess.from_rgb(probe_picture())[None]))[0]
    return torch.stack([pixels, pixels.flip(1, 2)])


def import_vit(source: Source, copied: bool = True) -> ViT:
    """Our ViT. Unless they are `copied`, it shares the source's weights, which nobody may then change."""
    pixels = checked_preprocessing(source)
    with _known(source.module), torch.no_grad():
        vit = ViT.from_weights(source.spec, _fitted_weights(source, copied))
        expected, actual = source(pixels), vit(pixels)
    if not reproduces(expected, actual):
        raise Unsupported(
            f"The imported {type(source.module).__name__} does not reproduce the original's output, so it has a "
            "part that Tersa does not know.",
            SUPPORTED,
        )
    return vit


def _fitted_weights(source: Source, copied: bool) -> dict[str, torch.Tensor]:
    """The source's weights in our shapes. Whatever is left over must not matter, which the output check proves."""
    found = source.weights()
    wanted = ViT.blank(source.spec).state_dict()
    weights = {}
    for name, like in wanted.items():
        tensor = found.get(name, torch.zeros(like.shape) if name.endswith(".bias") else None)
        if tensor is None or tensor.numel() != like.numel():
            raise unsupported(f"This form of {type(source.module).__name__}, which has no ordinary {name},")
        weights[name] = tensor.to(copy=copied).reshape(like.shape).contiguous()
    return weights
