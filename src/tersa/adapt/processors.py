"""An image processor of transformers as our preprocessing. Each has its own rules, so the two are compared."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.models.auto import modeling_auto

from tersa.adapt.hub import from_pretrained
from tersa.adapt.imagenet import usual_preprocessing
from tersa.adapt.source import loading
from tersa.adapt.usage import Usage
from tersa.errors import TersaError, first_line
from tersa.models.free_size import FreeSize
from tersa.models.preprocess import Preprocess

PIXEL_TOLERANCE = 1.0  # mean grey levels; two libraries' resizing differs by about 0.2
IRREPRODUCIBLE = (
    "The model's preprocessing is more than a resize, a centre crop and a normalisation, so Tersa cannot reproduce "
    "it. State one with --resize or --letterbox, and --crop."
)
YOLOS_PATCH = 16
HALF_NORMALISED = "vit", "deit", "beit", "ijepa"  # the families whose usual mean and deviation are 0.5

Transform = Callable[[Image.Image], Tensor]


def probe_picture() -> Image.Image:
    """Coarse noise of an awkward size, on which a wrong crop or filter shows."""
    noise = np.random.default_rng(0).integers(0, 256, (31, 43, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((431, 317), Image.Resampling.NEAREST)


def agrees(preprocess: Preprocess, own: Tensor) -> bool:
    """Whether ours gives the pixels that the model's own preprocessing makes of the probe picture."""
    ours = torch.from_numpy(preprocess(probe_picture()))
    if own.shape != ours.shape:
        return False
    return bool(((own - ours).abs().mean((1, 2)) * 255 * torch.tensor(preprocess.std)).max() <= PIXEL_TOLERANCE)


def own_preprocessing(config: Any, usage: Usage) -> tuple[Preprocess, Transform | None, tuple[str, ...]]:
    """Returns the model's preprocessing, the processor that it was checked against, and what was assumed."""
    if usage.preprocess:
        return usage.applied(usage.preprocess), None, ()
    vision, origin = getattr(config, "vision_config", config), _processor_home(config.name_or_path)
    family = vision.model_type.removesuffix("_vision_model").removesuffix("_with_registers")
    channels, notes = getattr(vision, "num_channels", 3), list[str]()
    if origin:
        processor = saved_processor(origin)
    else:
        processor = _usual_processor(family, vision)
        usual = family if processor else "ImageNet models"
        notes.append(
            f"The model has no preprocessor_config.json, so the usual preprocessing of {usual} is "
            "assumed. If it was trained with another, save its image processor beside it."
        )
    if family == "siglip2":
        side = round(getattr(processor, "max_num_patches", vision.num_patches) ** 0.5) * vision.patch_size
        preprocess = usage.applied(_squashed(side, processor))
        notes.append(
            f"NaFlex takes any shape. Here each picture is resized to {preprocess.crop[0]}×{preprocess.crop[1]}."
        )
        return preprocess, None, tuple(notes)
    if processor is None:
        side = min(pair(getattr(vision, "image_size", None) or 224))
        return usage.applied(usual_preprocessing(side, channels)), None, tuple(notes)
    own, transform = reproduced(processor, channels, usage)
    return usage.applied(own), transform if usage.applied(own) == own else None, tuple(notes)


def reproduced(processor: Any, channels: int, usage: Usage) -> tuple[Preprocess, Transform | None]:
    """Our form of it, for a model of so many channels. Also its own transform, if that gives the same."""
    with loading("the settings of the model's image processor", "Correct its preprocessor_config.json."):
        if (usage.resize or usage.letterbox) and usage.input_size:  # only its colours are needed
            return _squashed(min(usage.input_size), processor).with_channels(channels), None
        if np.size(processor.image_mean) not in (1, 3):
            return next(_readings(processor, channels)), None

        def transform(image: Image.Image) -> Tensor:
            image = image.convert("L") if np.shape(processor.image_mean) == (1,) else image
            return processor(images=image, return_tensors="pt")["pixel_values"][0]

        own = transform(probe_picture())
        if (found := next((one for one in _readings(processor, len(own)) if agrees(one, own)), None)) is None:
            raise TersaError(IRREPRODUCIBLE)
        return found.with_channels(channels), transform if len(own) == channels else None


def pair(size: Any) -> tuple[int, int]:
    """Turns one size or two into a height and a width."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _processor_home(origin: str) -> str | None:
    """A hub id, or a folder that holds one. A Trainer's may lie beside its checkpoints."""
    if not origin or not Path(origin).is_dir():
        return origin
    folder = Path(origin).resolve()
    folders = [folder, folder.parent] if folder.name.startswith("checkpoint-") else [folder]
    return next((str(one) for one in folders if any(one.glob("*processor_config.json"))), None)


def saved_processor(origin: str) -> Any:
    """Loads the image processor of a folder or a hub id."""
    try:
        return from_pretrained(transformers.AutoImageProcessor, origin, trust_remote_code=False)
    except Exception as error:  # it checks few of its settings
        raise TersaError(
            f"Could not load the image processor of {origin} ({first_line(error)[:200]}). Save one beside the model."
        ) from error


def _usual_processor(family: str, config: Any) -> Any:
    height, width = pair(getattr(config, "image_size", None) or 224)
    size = {"height": height, "width": width}
    imagenet: dict[str, Any] = {
        "image_mean": transformers.image_utils.IMAGENET_DEFAULT_MEAN,
        "image_std": transformers.image_utils.IMAGENET_DEFAULT_STD,
    }
    if family in modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES:
        backends: Any = transformers.IMAGE_PROCESSOR_MAPPING[type(config)]
        return backends["torchvision"]()
    if family in ("clip", "aimv2"):
        return transformers.CLIPImageProcessor(size={"shortest_edge": max(height, width)}, crop_size=size)
    if family == "dinov2":
        size = {side: min(pixels, 224) for side, pixels in size.items()}
        return transformers.BitImageProcessor(
            size={"shortest_edge": max(size.values()) * 8 // 7}, crop_size=size, **imagenet
        )
    if family == "siglip":
        return transformers.SiglipImageProcessor(size=size)
    if family in ("dinov3_vit", "vit_mae"):
        return transformers.ViTImageProcessor(size=size, **imagenet)
    return transformers.ViTImageProcessor(size=size) if family in HALF_NORMALISED else None


def _squashed(side: int, processor: Any) -> Preprocess:
    half = {"interpolation": "bilinear", "mean": (0.5,) * 3, "std": (0.5,) * 3, "transparency": "ignored"}
    colours = _colours(processor, max(np.size(processor.image_mean), 3)) if processor else half
    return Preprocess.model_validate({"resize": (side, side), "crop": (side, side)} | colours)


def _readings(processor: Any, channels: int) -> Iterator[Preprocess]:
    """What its settings may mean, the plainest first."""
    size = {name: pixels for name, pixels in dict(processor.size or {}).items() if pixels}
    if hasattr(processor, "post_process_object_detection") and (free := list(_free_sizes(size))):
        yield from (Preprocess.model_validate(sizes | _colours(processor, channels)) for sizes in free)
        return
    if set(size) not in ({"height", "width"}, {"shortest_edge"}):
        raise TersaError(f"The model's preprocessing gives a size that varies ({size}). State one with --resize H,W.")
    stated = size.get("shortest_edge") or (size["height"], size["width"])
    cropped = dict(processor.crop_size) if getattr(processor, "do_center_crop", False) else {}
    crop = (cropped["height"], cropped["width"]) if cropped.get("height") else pair(stated)
    # ConvNeXt's and PoolFormer's resize by crop_pct and LeViT's by 8/7; from 384 pixels on, ConvNeXt's does not crop.
    larger = int(min(pair(stated)) / (getattr(processor, "crop_pct", None) or 7 / 8))
    for resize in stated, larger, crop:
        for rounding in "down", "nearest":
            fields = {"resize": resize, "crop": crop, "crop_rounding": rounding}
            yield Preprocess.model_validate(fields | _colours(processor, channels))


def _free_sizes(size: dict[str, int]) -> Iterator[dict[str, Any]]:
    """A detector's pictures keep their shape."""
    if set(size) == {"max_height", "max_width"}:
        box = size["max_height"], size["max_width"]
        yield {"resize": box, "crop": box, "free_size": FreeSize(rounding="down")}
    for multiple in (1, YOLOS_PATCH) if set(size) == {"shortest_edge", "longest_edge"} else ():
        side = size["shortest_edge"]
        free = FreeSize(rounding="transformers", longest=size["longest_edge"], multiple=multiple)
        yield {"resize": side, "crop": free.resized(side, side, side), "free_size": free}


def _colours(processor: Any, channels: int) -> dict[str, Any]:
    unit = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    mean, std = (np.broadcast_to(np.array(values, np.float64), channels) for values in (mean, std))
    mean = mean + bool(getattr(processor, "rescale_offset", False))  # these two are EfficientNet's
    std = std * (np.array(processor.image_std) if getattr(processor, "include_top", False) else 1)
    return {
        "interpolation": Image.Resampling(processor.resample).name.lower(),
        "mean": (mean / unit).tolist(),
        "std": (std / unit).tolist(),
        "bgr": bool(getattr(processor, "do_flip_channel_order", False)),
        "transparency": "ignored",  # as its pipelines load a file
        "reduce_labels": any(getattr(processor, name, False) for name in ("do_reduce_labels", "reduce_labels")),
    }
