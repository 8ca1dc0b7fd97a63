"""`--classes`: the names of a head's outputs or, for CLIP and SigLIP, the classes of a zero-shot classifier."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
import transformers
from torch import Tensor

from tersa.adapt.hub import from_pretrained
from tersa.adapt.source import Original, inference
from tersa.errors import TersaError, first_line
from tersa.progress import track

Classes: TypeAlias = str | os.PathLike[str] | Sequence[str]
Model = TypeVar("Model", bound=Original)

PROMPT = "a photo of a {}."
MAX_CLASSES, MAX_BYTES = 30_000, 10_000_000
TEXT_BATCH = 32


def read_classes(classes: Classes) -> dict[str, str]:
    """Returns each name with its prompt. An entry is a name, or a name, a tab and a prompt."""
    entries = _entries(Path(classes)) if isinstance(classes, str | os.PathLike) else classes
    if not all(isinstance(entry, str) for entry in entries):
        raise TersaError("The classes must be a list of names.")
    cells = [[cell.strip() for cell in entry.strip().split("\t", 1)] for entry in entries if entry.strip()]
    if not 1 <= len(cells) <= MAX_CLASSES:
        raise TersaError(f"Give 1 to {MAX_CLASSES:,} classes, one on each line, not {len(cells):,}.")
    if len(cells) == 1 and "," in cells[0][0]:
        raise TersaError(f"{cells[0][0][:60]!r} could be one class or several. Put each class on a line of its own.")
    if len(cells) > 1 and all(len(row) > 1 and row[0].isdecimal() for row in cells):
        raise TersaError(
            "Each class starts with a number, which could be its name or its index. List the names alone, in order."
        )
    [(name, count)] = Counter(row[0] for row in cells).most_common(1)
    if count > 1:
        raise TersaError(f"The class {name!r} is listed {count} times. Give each class a name of its own.")
    return {row[0]: row[1] if len(row) > 1 else PROMPT.format(row[0].replace("_", " ")) for row in cells}


def _entries(file: Path) -> Sequence[Any]:
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        raise TersaError(
            f"{file} is not a file of {MAX_BYTES:,} bytes at most. After --classes, give one with a class on each line."
        )
    try:
        if "\0" in (text := file.read_text(encoding="utf-8-sig")):
            raise UnicodeError
        entries = json.loads(text) if file.suffix.lower() == ".json" else text.split("\n")
    except UnicodeError as error:
        raise TersaError(f"{file} is not UTF-8. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise TersaError(f"{file} is not valid JSON ({first_line(error)}).") from error
    return entries if isinstance(entries, list) else [None]


def with_classes(original: Model, prompts: dict[str, str]) -> Model:
    """Names a head's outputs, or turns an image-text model into a zero-shot classifier."""
    module, spec, names = original.module, original.spec, tuple(prompts)
    if spec.task == "segment":  # the task knows which axis has the classes, and counts them
        return original.stated(labels=names)
    if hasattr(module, "get_text_features") and hasattr(module, "logit_scale") and len(spec.output_shape) == 1:
        if len(names) < 2:
            raise TersaError("A zero-shot classifier needs two classes or more.")
        note = f"The classes come from the text tower, with prompts such as {prompts[names[0]]!r}."
        headed = original.with_cosine_head(*_text_head(module, list(prompts.values())))
        return headed.stated(labels=names, task="classify").noting(note)
    if spec.labels is None:
        raise TersaError(
            "--classes names the outputs of a head, or goes to the text tower of CLIP or SigLIP from transformers. "
            "This model has neither."
        )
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
