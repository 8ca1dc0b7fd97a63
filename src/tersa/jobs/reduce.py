"""`tersa.reduce_tokens`: token reduction alone, with no search."""

from collections.abc import Sequence
from numbers import Integral

from tersa.adapt.importer import ModelLike, import_vit
from tersa.errors import TersaError
from tersa.jobs.sources import open_source
from tersa.jobs.speedup.schedules import staged_schedule
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Reduction
from tersa.models.vit import ViT
from tersa.nn.reducers import find_reducer


def reduce_tokens(
    model_or_name: ModelLike,
    reducer: str = "ward",
    keep_rate: float = 0.7,
    *,
    schedule: Sequence[int] | None = None,
    preprocess: Preprocess | None = None,
) -> ViT:
    """A copy of the model that keeps `keep_rate` of its patch tokens at each of three blocks (4, 7 and 10 of 12).

    A merging reducer can halve the tokens in one block at most, so the blocks that follow finish a deeper cut.
    `schedule` gives the count left after each block but the last, and overrides `keep_rate`.
    """
    fewest = find_reducer(reducer).fewest
    if not 0 < keep_rate <= 1:
        raise TersaError(f"keep_rate must be above 0 and at most 1, not {keep_rate}.")
    if schedule is not None and not all(isinstance(count, Integral) and count > 0 for count in schedule):
        raise TersaError(f"A schedule holds token counts: whole numbers above 0, not {list(schedule)}.")
    vit = import_vit(open_source(model_or_name, preprocess))
    if schedule is None:
        arch = vit.spec.architecture
        schedule = staged_schedule(arch.patches, arch.depth - 1, keep_rate, fewest)
    return vit.reduced(Reduction(reducer=reducer, schedule=tuple(schedule)))
