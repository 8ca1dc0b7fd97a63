"""The two files by which Optimum, transformers' pipeline and transformers.js open a saved folder."""

import json
from typing import Any

from PIL import Image

from tersa.deploy.folder import CONFIG, EXPORT_KEY, FORMAT_VERSION, PROCESSOR_CONFIG
from tersa.graph.files import INPUT
from tersa.models.any_spec import AnySpec, signature_of
from tersa.models.spec import output_name

# Our model.safetensors has other names than a ViT of transformers, which would start at random and only warn.
NO_WEIGHTS = "open-this-folder-with-optimum-or-tersa.safetensors"


def hub_configs(spec: AnySpec) -> dict[str, str]:
    """Writes both configs, unless a pipeline would read other pixels than the model needs, or misread its outputs."""
    preprocess = spec.preprocess
    other_resizing = preprocess.keep_shape or preprocess.letterbox or not preprocess.antialias
    other_pixels = len(preprocess.mean) != 3 or preprocess.bgr or preprocess.pixel_range or other_resizing
    other_outputs = spec.detects or spec.activation or (spec.labels and spec.task in ("regression", "segment"))
    if other_pixels or other_outputs or not _is_called_as_usual(spec):
        return {}
    # To these libraries, a `vit` is any graph from pixel_values to logits.
    config: dict[str, Any] = {"model_type": "vit", "image_size": max(preprocess.crop), EXPORT_KEY: FORMAT_VERSION}
    config |= {"transformers_weights": NO_WEIGHTS, "transformers.js_config": {"dtype": "fp32"}}
    if spec.labels:
        config |= {
            "architectures": ["ViTForImageClassification"],
            "problem_type": "multi_label_classification" if spec.task == "multilabel" else None,
            "id2label": dict(enumerate(spec.labels)),
            "label2id": {label: index for index, label in enumerate(spec.labels)},
        }
    resize = preprocess.resize
    processor = {
        "image_processor_type": "CLIPImageProcessor",  # the one that takes either kind of size, and a crop
        "size": {"shortest_edge": resize} if isinstance(resize, int) else _size(resize),
        "resample": int(Image.Resampling[preprocess.interpolation.upper()]),
        "crop_size": _size(preprocess.crop),
        "rescale_factor": 1 / 255,
        "image_mean": preprocess.mean,
        "image_std": preprocess.std,
    } | dict.fromkeys(["do_convert_rgb", "do_resize", "do_center_crop", "do_rescale", "do_normalize"], True)
    return {CONFIG: json.dumps(config, indent=1), PROCESSOR_CONFIG: json.dumps(processor, indent=1)}


def _is_called_as_usual(spec: AnySpec) -> bool:
    if (own := signature_of(spec)) is None:
        return True
    names, shapes = (own.input, own.output), (own.channels_last, own.batch, own.output_shape)
    usual = (INPUT, output_name(spec)), (False, None, spec.output_shape), ("float32", "float32")
    return (names, shapes, own.types) == usual


def _size(sides: tuple[int, int]) -> dict[str, int]:
    return {"height": sides[0], "width": sides[1]}
