"""`tersa.evaluate`: an image model's score on labelled data, or a language model's perplexity."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tersa.data.boxes.listing import BoxListing
from tersa.data.label_options import LabelOptions
from tersa.data.listing import Listing
from tersa.kinds import Model, resolve, takes_model_options
from tersa.models.bit_depth import read_pixel_range
from tersa.options import check_batch_and_threads, refuse_options
from tersa.progress import takes_progress
from tersa.tasks import introduced


@takes_progress
@takes_model_options
def evaluate(
    model: Model,
    data: str | os.PathLike[str],
    *,
    pixel_range: str | float | Sequence[float] | None = None,
    batch: int | None = None,
    device: str | None = None,
    threads: int | None = None,
    ignore: int | None = None,
    reduce_labels: bool | None = None,
    masks: str | os.PathLike[str] | None = None,
    context: int | None = None,
    kv_budget: int | None = None,
    phi: str | None = None,
    prefill: str | None = None,
    facts: bool = False,
    seed: int | None = None,
    max_tokens: int | None = None,
    tokenizer: Any = None,
    **described: Any,
) -> dict[str, Any]:
    """Scores the test split, else the validation split, else all of the data. Accuracies run from 0 to 1.

    In a segmenter's masks, `ignore` is the value to leave out. With `reduce_labels`, classes count from 1.
    `masks` is their folder, where the data has several.
    With `facts`, a language model is asked for facts that are planted in the text. `seed` chooses them.
    """
    check_batch_and_threads(batch, threads)
    kind = resolve(model, for_inference=True, **described)
    task = kind.given.task
    levels = read_pixel_range(pixel_range)
    of_text: dict[str, Any] = {"context": context, "kv_budget": kv_budget, "phi": phi, "prefill": prefill}
    of_text |= {"facts": facts or None, "seed": seed, "max_tokens": max_tokens, "tokenizer": tokenizer}
    labels = LabelOptions(True, masks, ignore, reduce_labels)
    if kind.takes == "text":
        from tersa.text.evaluate import evaluate_text  # a saved classifier needs no torch

        of_images = kind.given.changes | labels.of_maps
        refuse_options("it is for image models", task=task, pixel_range=pixel_range, **of_images)
        return evaluate_text(kind, Path(data), batch, device or "cpu", threads, **of_text)
    refuse_options(f"{kind.name} is no language model that Tersa could find", **of_text)
    listing = (BoxListing if kind.gives == "boxes" else Listing)(Path(data))  # before a download
    kind.examples = listing.pictures if isinstance(listing, Listing) else ()
    with kind.running(batch, device, threads) as runner:
        meaning = introduced(runner.spec, task, runner.notes)
        spec = runner.spec.model_copy(update={"preprocess": runner.spec.preprocess.with_range(levels)})
        meaning.read_labels_as(labels)
        result = meaning.evaluate(replace(runner, spec=spec), listing)
    return result | {"task": meaning.reported, "notes": [*runner.notes, *result["notes"]]}
