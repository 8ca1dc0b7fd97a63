"""`tersa.reduce_tokens`: token reduction alone, with no search."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from tersa.adapt.importer import import_vit
from tersa.adapt.towers import with_keep_rate
from tersa.adapt.vision_language import reads_pictures
from tersa.errors import TersaError
from tersa.kinds import Model, resolve
from tersa.kinds.language import causal
from tersa.models.preprocess import Preprocess
from tersa.models.rebuild import at_image_size, rebuilt
from tersa.models.schedules import (
    DEFAULT_KEEP_RATE,
    DEFAULT_REDUCER,
    check_keep_rate,
    feasible,
    staged_schedule,
    stages,
)
from tersa.models.spec import Clca, Reduction
from tersa.models.swapped import check_unreduced
from tersa.nn.reducers import find_reducer
from tersa.options import refuse_options
from tersa.progress import caution


def reduce_tokens(
    model_or_name: Model,
    reducer: str | None = None,
    keep_rate: float | None = None,
    *,
    schedule: Sequence[int] | None = None,
    clca: bool = False,
    image_size: int | None = None,
    preprocess: Preprocess | None = None,
) -> Any:
    """A copy of the model that keeps `keep_rate` of its patch tokens at each of three blocks (4, 7 and 10 of 12).

    A merging reducer can halve the tokens in one block at most, so the blocks that follow finish a deeper cut.
    `schedule` gives the count left after each block but the last, and overrides `keep_rate`.
    By default a model that was trained with a reduction keeps it, and any other gets `ward` at 0.7.
    It takes any image size, and keeps the same shares there. `tersa.save` writes it to a folder.
    CLCA, and a reducer that learns, add weights that have yet to be trained.
    A vision-language model comes back as a transformers model, whose tower merges its tokens with `peaks`.
    """
    find_reducer(DEFAULT_REDUCER if reducer is None else reducer)
    check_keep_rate(keep_rate)
    if schedule is not None and not all(isinstance(count, Integral) and count > 0 for count in schedule):
        raise TersaError(f"A schedule holds token counts: whole numbers above 0, not {list(schedule)}.")
    if image_size is not None and not (isinstance(image_size, Integral) and image_size > 0):
        raise TersaError(f"image_size must be a whole number above 0, not {image_size}.")
    if reads_pictures(getattr(kind := resolve(model_or_name, preprocess), "config", None)):
        others = {"schedule": schedule, "clca": clca or None, "image_size": image_size, "preprocess": preprocess}
        refuse_options("a vision-language model takes only a reducer and a keep_rate", **others)
        return with_keep_rate(causal(kind).on(torch.device("cpu")), reducer, keep_rate)
    source = kind.source()
    check_unreduced(source.spec.architecture)
    vit = import_vit(source.for_any_size())
    for note in source.notes:
        caution(note)
    spec = at_image_size(vit.spec, image_size) if image_size else vit.spec
    arch = spec.architecture
    if clca and spec.clca is None:
        spec = spec.model_copy(update={"clca": Clca(stages=stages(arch.depth), head=spec.labels is not None)})
    trained = spec.reduction if spec.fitted else Reduction()
    reducer = reducer or trained.reducer or DEFAULT_REDUCER
    if schedule is None and keep_rate is None and trained.schedule:
        scale = arch.patches / vit.spec.architecture.patches
        schedule = feasible(arch.patches, [scale * count for count in trained.schedule], find_reducer(reducer).fewest)
    elif schedule is None:
        schedule = staged_schedule(arch, reducer, keep_rate or DEFAULT_KEEP_RATE)
    spec = spec.model_copy(update={"reduction": Reduction(reducer=reducer, schedule=tuple(schedule))})
    with torch.random.fork_rng([]):  # the caller's random numbers stay as they were
        model, fresh = rebuilt(vit, spec)
    model.spec = spec.model_copy(update={"fitted": spec.fitted or bool(fresh)})
    return model
