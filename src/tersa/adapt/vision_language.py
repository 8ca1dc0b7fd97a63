"""Models that read pictures and write text: which ones Tersa knows, and how a question about pictures is put to one."""

from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from tersa.errors import TersaError

FAMILIES = {"SmolVLM, Idefics3": ["idefics3", "smolvlm"], "LLaVA": ["llava"], "Qwen2-VL": ["qwen2_vl"]}


def reads_pictures(config: Any) -> bool:
    """Whether a config, or the fields of its file, are those of a supported vision-language model."""
    family = config.get("model_type") if isinstance(config, dict) else getattr(config, "model_type", None)
    return any(family in types for types in FAMILIES.values())


def text_config(config: Any) -> Any:
    """Returns the config of the part that reads text."""
    return config.text_config if reads_pictures(config) else config


def picture_tokens(config: Any, pixel_values: Tensor) -> int:
    """How many tokens a processor's pixels stand for."""
    tower = config.vision_config
    if config.model_type == "qwen2_vl":
        return len(pixel_values) // tower.spatial_merge_size**2
    patches = (tower.image_size // tower.patch_size) ** 2
    if config.model_type == "llava":
        return len(pixel_values) * (patches + (config.vision_feature_select_strategy == "full"))
    return int(pixel_values.flatten(2).any(2).sum()) * patches // config.scale_factor**2  # a blank tile is padding


def question_inputs(processor: Any, pictures: Sequence[Image.Image], question: str, **options: Any) -> dict[str, Any]:
    """The model's inputs for one turn: the pictures, and then the question. `options` go to the image processor."""
    if special := [token for token in map(str, processor.tokenizer.all_special_tokens) if token in question]:
        raise TersaError(f"The prompt holds {special[0]}, which this model would read as a marker. Leave it out.")
    if processor.chat_template:
        content = [*[{"type": "image"}] * len(pictures), {"type": "text", "text": question}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    else:
        text = f"{processor.image_token}\n" * len(pictures) + question
    begun = text.startswith(processor.tokenizer.bos_token or "\0")
    return dict(processor(images=[*pictures], text=text, add_special_tokens=not begun, return_tensors="pt", **options))


def on_model(inputs: dict[str, Any], model: Any) -> dict[str, Any]:
    """Moves the inputs to the model's device, with the pixels in its precision."""
    return {name: x.to(model.device, model.dtype if x.is_floating_point() else x.dtype) for name, x in inputs.items()}
