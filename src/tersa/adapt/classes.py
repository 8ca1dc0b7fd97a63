"""`--classes`: the names of a head's outputs or, for CLIP and SigLIP, the classes of a zero-shot classifier."""

from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor

from tersa.adapt.class_lists import BACKGROUND, read_names, read_prompts
from tersa.adapt.hub import from_pretrained
from tersa.adapt.source import Original, inference
from tersa.adapt.usage import Classes
from tersa.errors import TersaError, first_line
from tersa.progress import track

Model = TypeVar("Model", bound=Original)

TEXT_BATCH = 32


def with_classes(original: Model, classes: Classes) -> Model:
    """Names a head's outputs, or turns an image-text model into a zero-shot classifier."""
    module, spec = original.module, original.spec
    if hasattr(module, "get_text_features") and hasattr(module, "logit_scale") and len(spec.output_shape) == 1:
        names = tuple(prompts := read_prompts(classes))
        if len(names) < 2:
            raise TersaError("A zero-shot classifier needs two classes or more.")
        note = f"The classes come from the text tower, with prompts such as {prompts[names[0]]!r}."
        headed = original.with_cosine_head(*_text_head(module, list(prompts.values())))
        return headed.stated(labels=names, task="classify").noting(note)
    names = read_names(classes)
    if spec.task == "segment":  # the task knows which axis has the classes, and counts them
        return original.stated(labels=names)
    if spec.labels is None:
        raise TersaError(
            "--classes names the outputs of a head, or goes to the text tower of CLIP or SigLIP from transformers. "
            "This model has neither."
        )
    if spec.labels[0] == BACKGROUND and len(names) == len(spec.labels) - 1:
        names = BACKGROUND, *names
    if len(names) != spec.outputs:
        raise TersaError(
            f"The model has {spec.outputs} outputs, but --classes lists {len(names)}. Give one name for each, in order."
        )
    return original.stated(labels=names)


def _text_head(module: Any, prompts: list[str]) -> tuple[Tensor, Tensor]:
    """The weight and the bias that give the model's own `logits_per_image`."""
    origin = module.config.name_or_path
    try:
        tokenizer = from_pretrained(transformers.AutoTokenizer, origin, trust_remote_code=False)
    except (OSError, ValueError, ImportError, TypeError) as error:
        raise TersaError(
            f"--classes needs the model's tokenizer ({first_line(error)[:200]}). Save it in the model's folder."
        ) from error
    # SigLIP reads the last position, so its texts are padded to the length that it was trained with.
    length = module.config.text_config.max_position_embeddings
    if is_siglip := module.config.model_type.startswith("siglip"):
        # As it was trained, though SigLIP 2's tokenizer keeps capitals.
        prompts = [prompt.lower() for prompt in prompts]
    tokens = tokenizer(prompts, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    if len(tokens["input_ids"].unique(dim=0)) < len(prompts):
        raise TersaError(
            "Two of the classes read the same to the model's tokenizer. Reword them, and check that the tokenizer is "
            "saved in the model's folder."
        )
    if is_siglip:  # trained with no mask
        tokens.pop("attention_mask", None)
    with inference(module):
        starts = track(range(0, len(prompts), TEXT_BATCH), "Reading the classes")
        batches = ({key: rows[start : start + TEXT_BATCH] for key, rows in tokens.items()} for start in starts)
        texts = torch.cat([module.get_text_features(**batch).pooler_output for batch in batches])
        scale = module.logit_scale.clamp_max(getattr(module, "max_log_logit_scale", torch.inf)).exp()
        return scale * torch.nn.functional.normalize(texts), torch.zeros(len(texts)) + getattr(module, "logit_bias", 0)
