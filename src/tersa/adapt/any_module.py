"""Any module from a batch of images to one tensor: how to call it, what it takes, and what it gives."""

from collections.abc import Callable, Mapping
from typing import Any

import transformers
from torch import Tensor, nn

from tersa.adapt import from_open_clip, from_timm, from_torchvision, from_transformers
from tersa.adapt.imagenet import default_labels
from tersa.adapt.importer import checked_preprocessing, probe_pixels, unwrapped
from tersa.adapt.preprocessing import preprocessing_of
from tersa.adapt.source import PROBLEM_TYPES, Original, inference, reproduces
from tersa.adapt.usage import Usage
from tersa.errors import TersaError, first_line, more_than_boxes
from tersa.models.networks.base import Network
from tersa.models.outputs import TaskName
from tersa.models.traced_spec import TracedSpec
from tersa.models.vit import ViT

# The one that is meant, where a model gives several outputs by name. `out` is that of torchvision's segmenters.
MAIN_OUTPUTS = "logits", "out", "predicted_depth", "image_embeds", "pooler_output", "last_hidden_state"
INNER_OUTPUTS = "last_hidden_state", "hidden_states", "attentions", "reshaped_hidden_states", "loss"  # of no head
EMBEDDINGS = "image_embeds", "pooler_output"
OWN_CODE = "its own code"
UNREAD_BOXES = (
    "The model gives boxes, but is no detector of transformers. Pass that itself, or make yours give rows of xmin, "
    "ymin, xmax, ymax, score and class, and pass --task detect."
)
MAX_AXES = 3  # of the output for one image


def describe_module(module: nn.Module, usage: Usage) -> Original:
    """Runs a module on test pictures, to learn its input, its output and what that means."""
    module = unwrapped(module)
    preprocess, transform, notes = preprocessing_of(module, usage)
    if hasattr(module, "pretrained_cfg"):
        module = from_timm.at_size(module, preprocess.crop)
    call, pixels = _call(module, usage.features), probe_pixels(preprocess)
    whole = tried(module, call, pixels)
    key, output = _main_output(whole, usage.output_name)
    if others := [name for name in _named(whole) if key and name not in (key, *INNER_OUTPUTS)]:
        notes += (
            f"The model also gives {', '.join(others[:6])}, which Tersa leaves out: it takes only {key}. For another, "
            "pass --output-name.",
        )

    def forward(module: nn.Module, pixels: Tensor) -> Tensor:
        found = _main_output(call(module, pixels), key)[1].float()
        if found.ndim < 2:  # squeezed
            return found.reshape(pixels.shape[0], -1)
        return found.flatten(1) if found.ndim > 2 and found.shape[2:].numel() == 1 else found

    if not output.is_floating_point() or output.shape[:1] != pixels.shape[:1] or output.ndim > 1 + MAX_AXES:
        raise TersaError(
            f"For 2 images, {type(module).__name__} gives {tuple(output.shape)} values of {output.dtype}. Tersa needs "
            f"scores or features with a row per image, and {MAX_AXES} more axes at most. Leave out any final argmax."
        )
    both = tried(module, forward, pixels)
    # In a batch of the same size, whose kernels round alike.
    if not reproduces(both[1:], tried(module, forward, pixels[[1, 1]])[1:]):
        raise TersaError(
            f"The output of {type(module).__name__} for an image changes from call to call, or with the rest of its "
            "batch, so nothing could be checked against it. Turn off its random steps and its batch statistics."
        )
    shape = tuple(both.shape[1:])
    labels, task = _meaning(module, key, shape)
    parameters = sum(weight.numel() for weight in module.parameters())
    spec = TracedSpec(
        traced=type(module).__name__,
        preprocess=preprocess,
        output_shape=shape,
        labels=labels,
        task=task,
        parameters=parameters,
    )
    original = Original(
        library=library_of(module), module=module, spec=spec, forward=forward, transform=transform, notes=notes
    )
    checked_preprocessing(original)
    return original


def tried(module: nn.Module, call: Callable[[nn.Module, Tensor], Any], pixels: Tensor) -> Any:
    """Runs a user's module, and turns whatever it raises into one message."""
    try:
        with inference(module):
            return call(module, pixels)
    except TersaError:
        raise
    except Exception as error:  # from the model's own code
        raise TersaError(
            f"{type(module).__name__} does not run on pixels of shape {tuple(pixels.shape)} "
            f"({first_line(error)[:200]}). "
            "It must take one batch of images. State its size with --image-size or --crop."
        ) from error


def _call(module: Any, features: bool) -> Callable[[Any, Tensor], Any]:
    if not isinstance(module, transformers.PreTrainedModel):
        if from_open_clip.is_pair(module):
            return lambda module, pixels: module.encode_image(pixels)
        if features and isinstance(module, Network):
            return lambda module, pixels: module.features(pixels)[-1]
        return from_timm.features if features and hasattr(module, "forward_features") else from_timm.outputs
    if features and not type(module).__name__.endswith(("Segmentation", "DepthEstimation")):
        return from_transformers.features
    if hasattr(module, "get_image_features"):
        return lambda module, pixels: from_transformers.call(module.get_image_features, module, pixels)
    return lambda module, pixels: from_transformers.call(module, module, pixels)


def _named(output: Any) -> dict[str, Any]:
    output = output._asdict() if hasattr(output, "_asdict") else output
    entries = (
        output.items() if isinstance(output, Mapping) else enumerate(output if isinstance(output, tuple | list) else [])
    )
    return {str(name): value for name, value in entries if value is not None}


def _main_output(output: Any, chosen: str | None = None) -> tuple[str | None, Tensor]:
    """Those of a tuple are named by their places, from 0."""
    if isinstance(output, Tensor) and chosen is None:
        return None, output
    named = _named(output)
    if "pred_boxes" in named and chosen is None:
        raise more_than_boxes("The model") if "pred_masks" in named else TersaError(UNREAD_BOXES)
    main = next(filter(named.__contains__, MAIN_OUTPUTS if chosen is None else [chosen]), None)
    if main or (len(named) == 1 and chosen is None):
        return main, _main_output(named[main or next(iter(named))])[1]
    if not named:
        raise TersaError(
            f"The model gives a {type(output).__name__}, with no outputs to choose among. It must give a tensor, or "
            "several of which --output-name picks one."
        )
    raise TersaError(f"The model gives the outputs {', '.join(list(named)[:12])}. Pick one with --output-name.")


def _meaning(module: Any, key: str | None, shape: tuple[int, ...]) -> tuple[tuple[str, ...] | None, TaskName | None]:
    """The labels, and the task if the model states it."""
    if len(shape) == 3 and key == "logits" and from_transformers.is_segmenter(module):
        return from_transformers.labels_of(module.config, shape[0]), "segment"
    if len(shape) == 3 and from_torchvision.is_segmenter(module):
        return from_torchvision.segment_labels(shape[0]), "segment"
    if len(shape) > 1:
        return None, "regression" if key == "predicted_depth" else None
    if isinstance(module, Network | ViT):
        return module.labels, module.spec.task or (None if module.labels else "embedding")
    if from_open_clip.is_pair(module) or from_open_clip.is_tower(module):
        return None, "embedding"
    if isinstance(module, transformers.PreTrainedModel) and key:
        if key in EMBEDDINGS:
            return None, "embedding"
        return from_transformers.labels_of(module.config, shape[0]), PROBLEM_TYPES.get(module.config.problem_type)
    config = getattr(module, "pretrained_cfg", None)
    if config is None:
        return default_labels(shape[0]), None
    head = module.get_classifier()
    headless = isinstance(head, nn.Module) and not list(head.parameters())
    if headless or from_timm.projects(config, shape[0]):
        return None, "embedding"
    return from_timm.labels_of(config, shape[0]), from_timm.task_of(config)


def library_of(module: nn.Module) -> str:
    """Names the library that the module's class comes from."""
    package = type(module).__module__.partition(".")[0]
    return package if package in ("transformers", "timm", "torchvision", "open_clip") else OWN_CODE
