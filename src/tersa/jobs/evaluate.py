"""`tersa.evaluate`: an image model's score on labelled data, or a language model's perplexity."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tersa.data.boxes.listing import BoxListing
from tersa.data.listing import Listing
from tersa.kinds import Model, model_options, resolve
from tersa.models.bit_depth import read_pixel_range
from tersa.options import Statistics, check_batch_and_threads, refuse_options
from tersa.tasks import introduced

if TYPE_CHECKING:
    from tersa.adapt.classes import Classes


def evaluate(
    model: Model,
    data: str | os.PathLike[str],
    *,
    task: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    classes: "Classes | None" = None,
    image_size: int | None = None,
    mean: Statistics = None,
    std: Statistics = None,
    pixel_range: str | float | Sequence[float] | None = None,
    batch: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
    ignore: int | None = None,
    reduce_labels: bool = False,
    context: int | None = None,
    kv_budget: int | None = None,
    phi: str | None = None,
    prefill: str | None = None,
    facts: bool = False,
    seed: int | None = None,
    max_tokens: int | None = None,
    tokenizer: Any = None,
) -> dict[str, Any]:
    """Scores the test split, else the validation split, else all of the data. Accuracies run from 0 to 1.

    In a segmenter's masks, `ignore` is the value to leave out. With `reduce_labels`, classes count from 1.
    With `facts`, a language model is asked for facts that are planted in the text. `seed` chooses them.
    """
    check_batch_and_threads(batch, threads)
    of_model = model_options(locals())
    kind = resolve(model, for_inference=True, **of_model)
    levels = read_pixel_range(pixel_range)
    of_text: dict[str, Any] = {"context": context, "kv_budget": kv_budget, "phi": phi, "prefill": prefill}
    of_text |= {"facts": facts or None, "seed": seed, "max_tokens": max_tokens, "tokenizer": tokenizer}
    of_masks: dict[str, Any] = {"ignore": ignore, "reduce_labels": reduce_labels or None}
    if kind.takes == "text":
        from tersa.text.evaluate import evaluate_text  # a saved classifier needs no torch

        refuse_options("it is for image models", task=task, pixel_range=pixel_range, **kind.given.changes, **of_masks)
        return evaluate_text(kind, Path(data), batch, device, threads, **of_text)
    refuse_options(f"{kind.name} is no language model that Tersa could find", **of_text)
    listing = (BoxListing if kind.gives == "boxes" else Listing)(Path(data))  # before a download
    with kind.running(batch, device, threads) as runner:
        meaning = introduced(runner.spec, task, runner.notes)
        spec = runner.spec.model_copy(update={"preprocess": runner.spec.preprocess.with_range(levels)})
        if not meaning.gives_masks:
            refuse_options("it is for a segmenter's masks", **of_masks)
        given = {name: value for name, value in of_masks.items() if value is not None}
        result = meaning.evaluate(replace(runner, spec=spec), listing, **given)
    return result | {"task": meaning.reported, "notes": [*runner.notes, *result["notes"]]}
