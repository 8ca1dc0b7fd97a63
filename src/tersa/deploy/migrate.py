"""Brings a saved folder of any earlier format to today's, as it is read. No other code knows those formats."""

import re
from typing import Any, TypeVar

from tersa.models.any_spec import AnySpec

Weight = TypeVar("Weight")

# What a folder with no list of `files` may hold, beside those that have a checksum.
UNLISTED = ["report.html", "report.json", "search.safetensors", "metrics.jsonl"]
UNLISTED_FOR_TEXT = [*UNLISTED, "generation_config.json", "tokenizer_config.json"]


def current_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of tersa.json as they are today. Those that were added since have defaults."""
    fields = {"files": UNLISTED_FOR_TEXT if fields.get("task") == "text" else UNLISTED} | fields
    first_by_image = 5 if fields.get("labels") else 6
    if fields.get("precision") == "int8" and fields.get("format_version") in range(first_by_image):
        fields["mixes_batch"] = True
    # Up to format 15, the target cuda wrote a model.onnx.
    if fields.get("target") == "cuda" and fields.get("format_version") in range(16):
        fields["target"] = "onnxruntime"
    # Up to format 11, every large JPEG was decoded at a reduced size.
    if fields.get("format_version") in range(12) and isinstance(fields.get("preprocess"), dict):
        fields["preprocess"] = fields["preprocess"] | {"reduced_decoding": True}
    # Up to format 8, a spec had a `draft`: a flag if it was traced, or else null or the draft's own spec.
    draft = fields.pop("draft", None)
    if isinstance(draft, dict) and isinstance(draft.get("trunk"), dict):
        draft["trunk"].pop("draft", None)
    if draft:
        fields |= {"cascade": draft} if "traced" in fields else {"drafts": [draft]}
    return fields


def current_weights(weights: dict[str, Weight]) -> dict[str, Weight]:
    """Renames the weights of a lone draft, which is all that a folder could hold up to format 8."""
    return {re.sub(r"^draft\.", "drafts.0.", name): weight for name, weight in weights.items()}


def format_notes(spec: AnySpec) -> tuple[str, ...]:
    """Warns of what no migration can mend. Up to format 5, a lone output was taken for a class."""
    if spec.task is None and spec.outputs == 1 and not spec.detects:
        return ("This folder has one output, and an earlier budget could not fail for that. Run `speedup` again.",)
    return ()
