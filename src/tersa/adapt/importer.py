"""Imports a supported model into our ViT, and refuses it if the two disagree."""

import copy

import numpy as np
import timm
import torch
import torchvision
import transformers
from PIL import Image
from pydantic import ValidationError
from torch import nn

from tersa.adapt import from_timm, from_torchvision, from_transformers
from tersa.adapt.source import SUPPORTED, Source, inference, reproduces, unsupported
from tersa.errors import TersaError
from tersa.models.cascade import Cascade
from tersa.models.checked import first_problem
from tersa.models.preprocess import Preprocess
from tersa.models.vit import ViT

PIXEL_TOLERANCE = 1.0  # mean grey levels; two libraries' resizing differs by about 0.2
IMPORTERS = {
    transformers.PreTrainedModel: from_transformers.describe,
    timm.models.VisionTransformer: from_timm.describe,
    torchvision.models.VisionTransformer: from_torchvision.describe,
}


def describe(module: nn.Module, preprocess: Preprocess | None = None) -> Source:
    """The model as its own library runs it, in float32 on the CPU. A live module is never changed."""
    module = unwrapped(module)
    if isinstance(module, ViT):
        spec = module.spec.model_copy(update={"preprocess": preprocess or module.preprocess})
        return Source("tersa", module, spec, lambda: copy.deepcopy(module.state_dict()))
    for kind, importer in IMPORTERS.items():
        if isinstance(module, kind):
            try:
                return importer(module, preprocess)
            except ValidationError as error:
                raise unsupported(f"This {type(module).__name__} ({first_problem(error)})") from error
            except AttributeError as error:
                raise unsupported(f"This {type(module).__name__}, of which a part was replaced ({error}),") from error
    raise unsupported(type(module).__name__)


def bare(module: nn.Module) -> nn.Module:
    module = getattr(module, "_orig_mod", module)  # torch.compile's wrapper
    module = from_timm.out_of_wrapper(module) if hasattr(module, "timm_model") else module
    return module.fallback if isinstance(module, Cascade) else module  # which has the original's weights


def unwrapped(module: nn.Module) -> nn.Module:
    """The model itself or, if that is not in float32 on the CPU, a copy that is."""
    module = bare(module)
    if hasattr(module, "get_classifier") and hasattr(module, "num_classes"):  # as timm's models do
        module = from_timm.with_plain_head(module)
    if any(p.dtype != torch.float32 or p.device.type != "cpu" for p in module.parameters()):
        return copy.deepcopy(module).to("cpu", torch.float32)
    return module


def checked_preprocessing(source: Source) -> torch.Tensor:
    """A test picture as our preprocessing gives it, once that agrees with the model's own."""
    picture, preprocess = _test_picture(), source.spec.preprocess
    pixels = torch.from_numpy(preprocess(picture))
    if source.transform is not None:
        own = source.transform(picture)
        if own.shape != pixels.shape or (
            ((own - pixels).abs().mean((1, 2)) * 255 * torch.tensor(preprocess.std)).max() > PIXEL_TOLERANCE
        ):
            raise TersaError(
                "The model's preprocessing is more than a resize, a centre crop and a normalisation, so Tersa cannot "
                "reproduce it. In Python, pass preprocess=tersa.Preprocess(...)."
            )
    return pixels


def import_vit(source: Source) -> ViT:
    """Our ViT, with its own copy of the weights."""
    vit, pixels = ViT.from_weights(source.spec, _fitted_weights(source)), checked_preprocessing(source)
    pixels = torch.stack([pixels, pixels.flip(1, 2)])
    with inference(source.module):
        expected, actual = source.forward(source.module, pixels), vit(pixels)
    if not reproduces(expected, actual):
        raise TersaError(
            f"The imported {type(source.module).__name__} does not reproduce the original's output, so it has a "
            f"part that Tersa does not know. {SUPPORTED}"
        )
    return vit


def _fitted_weights(source: Source) -> dict[str, torch.Tensor]:
    """The source's weights in our shapes. Whatever is left over must not matter, which the output check proves."""
    found = source.weights()
    with torch.device("meta"):
        wanted = ViT(source.spec).state_dict()
    weights = {}
    for name, like in wanted.items():
        tensor = found.get(name, torch.zeros(like.shape) if name.endswith(".bias") else None)
        if tensor is None or tensor.numel() != like.numel():
            raise unsupported(f"This form of {type(source.module).__name__}, which has no ordinary {name},")
        weights[name] = tensor.reshape(like.shape).contiguous()
    return weights


def _test_picture() -> Image.Image:
    """Coarse noise of an awkward size, on which a wrong crop or filter shows."""
    noise = np.random.default_rng(0).integers(0, 256, (31, 43, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((431, 317), Image.Resampling.NEAREST)
