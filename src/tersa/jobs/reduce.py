"""`tersa.reduce_tokens`: token reduction alone, with no search."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from tersa.adapt.importer import import_vit
from tersa.adapt.towers import TowerReduction, reduce_tower, tower_blocks
from tersa.adapt.vision_language import sees
from tersa.errors import TersaError
from tersa.jobs.kinds import Model, resolve
from tersa.jobs.options import refuse_options
from tersa.jobs.speedup.search.schedules import feasible
from tersa.models.preprocess import Preprocess
from tersa.models.rebuild import at_image_size, rebuilt
from tersa.models.spec import Architecture, Clca, Reduction
from tersa.nn.reducers import find_reducer
from tersa.progress import caution

DEFAULT_REDUCER, DEFAULT_KEEP_RATE = "ward", 0.7
TOWER_REDUCER = "peaks"  # it can merge a blank page into one token, where pairs would merge its letters too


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
    CLCA, and a reducer that learns, add weights that have yet to be trained.
    A vision-language model comes back as a transformers model, whose tower merges its tokens with `peaks`.
    """
    find_reducer(DEFAULT_REDUCER if reducer is None else reducer)
    if keep_rate is not None and not 0 < keep_rate <= 1:
        raise TersaError(f"keep_rate must be above 0 and at most 1, not {keep_rate}.")
    if schedule is not None and not all(isinstance(count, Integral) and count > 0 for count in schedule):
        raise TersaError(f"A schedule holds token counts: whole numbers above 0, not {list(schedule)}.")
    if image_size is not None and not (isinstance(image_size, Integral) and image_size > 0):
        raise TersaError(f"image_size must be a whole number above 0, not {image_size}.")
    if sees(getattr(kind := resolve(model_or_name, preprocess), "config", None)):
        others = {"schedule": schedule, "clca": clca or None, "image_size": image_size, "preprocess": preprocess}
        refuse_options("a vision-language model takes only a reducer and a keep_rate", **others)
        return _with_reduced_tower(kind.language().on(torch.device("cpu")), reducer, keep_rate)
    vit = import_vit(source := kind.source())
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


def _with_reduced_tower(model: Any, reducer: str | None, keep_rate: float | None) -> Any:
    depth = len(tower_blocks(model))
    shares = tuple((keep_rate or DEFAULT_KEEP_RATE) ** count for count in _cuts(depth, depth))
    return reduce_tower(model, TowerReduction(reducer=reducer or TOWER_REDUCER, shares=shares))


def _cuts(depth: int, blocks: int) -> list[int]:
    """For each of the first blocks, how many cuts have been made by its end."""
    return [sum(stage <= block for stage in stages(depth)) for block in range(1, blocks + 1)]


def stages(depth: int) -> tuple[int, ...]:
    """Blocks 4, 7 and 10 of 12, counted from 1, or in proportion. The last block is never one."""
    return tuple(sorted({min(depth * quarter // 4 + 1, depth - 1) for quarter in (1, 2, 3)} - {0}))


def staged_schedule(arch: Architecture, reducer: str, keep_rate: float) -> tuple[int, ...]:
    cuts = _cuts(arch.depth, arch.depth - 1)
    return feasible(arch.patches, [arch.patches * keep_rate**count for count in cuts], find_reducer(reducer).fewest)
