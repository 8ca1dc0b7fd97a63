"""A traced model's draft: the model itself, on a smaller picture. It needs no training."""

from dataclasses import replace

import numpy as np

from tersa.adapt.any_module import at_size
from tersa.deploy.devices import as_run
from tersa.errors import TersaError
from tersa.jobs.speedup.draft.fallbacks import Drafted, Observation, Prospects
from tersa.jobs.speedup.sample import Part
from tersa.jobs.speedup.store import Arrays
from tersa.jobs.speedup.traced import LayerSearch, ResizedDraft, TracedModel
from tersa.jobs.tasks.base import DecisionBudget
from tersa.models.finite import is_finite
from tersa.progress import notice

SCALES = 0.57, 0.71  # of the input's side
PROBE_IMAGES = 256


def resized_draft(
    search: LayerSearch, budget: DecisionBudget, images: Part, original: np.ndarray, notes: list[str]
) -> Drafted | None:
    """None if the model cannot run at a smaller size. A note then says why."""
    backend, images = search.backend, images[:PROBE_IMAGES]
    models, failure = _smaller(backend.model)
    if not models:
        notes.append(f"There is no draft, as {failure}")
        return None
    search.leave_room()
    prospects = Prospects(search, budget, images, original, slowest=np.inf)

    def key(draft: ResizedDraft) -> str:
        return " ".join(map(str, ["resized", *draft.model.size, *sorted(draft.int8)]))

    def probed(draft: ResizedDraft) -> tuple[np.ndarray, float]:
        def run_and_time() -> Arrays:
            run = as_run(backend.alone(draft))
            return {"logits": images.outputs(run, 8, "Running a draft"), "time": np.array(search.time(run, rounds=8))}

        found = search.store.once(backend.key(key(draft)), run_and_time)
        return found["logits"], float(found["time"])

    def promise(draft: ResizedDraft) -> float:
        return prospects.promise(*probe) if is_finite((probe := probed(draft))[0]) else np.inf

    drafts = [ResizedDraft(model, frozenset()) for model in models]
    best = min(drafts, key=promise)
    # A draft answers only where it is sure, so it may bear more int8 than the fallback does.
    fastest = (min(trials, key=lambda trial: trial.time) for trials in (prospects.fallbacks(0), search.frontier))
    drafts += [replace(best, int8=int8) for int8 in dict.fromkeys(trial.plan.layers for trial in fastest) if int8]
    best = min(drafts, key=promise)
    for draft in drafts:
        notice(f"Tried {_describe(draft)}: {probed(draft)[1]:.0%} of float32's time, {promise(draft):.0%} in all")

    def observe(unseen: Part, _: np.ndarray) -> Observation:
        logits = unseen.outputs(as_run(backend.alone(best)), 8, "Running the draft")
        return Observation(
            logits, np.nan_to_num(budget.doubts(logits), nan=np.inf), lambda limit: replace(best, limit=limit)
        )

    about = {
        "description": _describe(best),
        "schedule": [],
        "minutes": 0.0,
        "views": 0,
        "tried": len(drafts),
        "guards": False,
    }
    return Drafted(observe, probed(best)[1], prospects.ranked(*probed(best), key(best)), about)


def _smaller(model: TracedModel) -> tuple[list[TracedModel], str]:
    """And the reason, in case there are none."""
    step = 32 if min(model.size) >= 128 else 8  # most networks halve their maps five times
    sizes = [tuple(max(round(scale * side / step), 1) * step for side in model.size) for scale in SCALES]
    models, failure = [], "the model takes no smaller image size."
    for height, width in dict.fromkeys(sizes):
        if (height, width) < model.size and (smaller := at_size(model.original, (height, width))):
            try:
                models.append(TracedModel(smaller, model.images, model.backend))
            except TersaError as error:
                failure = f"the export at {height}×{width} failed. {error}"
    return models, failure


def _describe(draft: ResizedDraft) -> str:
    precision = f"with {len(draft.int8)} layers in int8" if draft.int8 else "in float32"
    return f"the model itself at {draft.model.size[0]}×{draft.model.size[1]}, {precision}"
