"""Which of `speedup`'s options go together, and with which models."""

from pathlib import Path

from tersa.certify.budget import Tolerance
from tersa.data.images import Pictures
from tersa.deploy.atomic import check_destination
from tersa.deploy.folder import MANIFEST, WEIGHTS
from tersa.deploy.resume import work_folder
from tersa.deploy.targets.base import Target
from tersa.errors import TersaError
from tersa.jobs.speedup.tiers import Tier
from tersa.jobs.speedup.work import check_work_folder
from tersa.kinds import Model
from tersa.nn import Site
from tersa.nn.reducers import find_reducer
from tersa.options import check_ranges
from tersa.progress import notice
from tersa.tasks.base import InferenceTask

MAX_RECOVER_MINUTES = MAX_SPEEDUP = 10_000


def check_method(
    reducer: str | None, draft: "bool | Model", fallback: bool, recover: float | None, images: Pictures | None
) -> None:
    """Refuses options for the reducer and the draft that contradict one another."""
    if not fallback and (draft is False or reducer):
        raise TersaError(
            f"--no-fallback ships only the draft, so leave out {'--reducer' if reducer else '--no-draft'}."
        )
    if reducer is not None and list(find_reducer(reducer)(Site(prefix=1, heads=2, width=64, keep=8)).parameters()):
        raise TersaError(f"The reducer {reducer} has weights to learn, so use it with `tersa train`.")
    check_ranges(recover=(recover or 0, MAX_RECOVER_MINUTES))
    if (recover or not fallback or not isinstance(draft, bool)) and images is None:
        raise TersaError("A draft is made from your own images. Pass a folder of them; they need no labels.")
    if recover and draft is False:
        raise TersaError("--recover sets the draft's training time, so it does not go with --no-draft.")


def check_min_speedup(min_speedup: float | None, has_budget: bool) -> None:
    """Refuses a speed-up that is out of range, or that comes with a budget."""
    if min_speedup is not None and not 1 <= min_speedup <= MAX_SPEEDUP:
        raise TersaError(f"min-speedup must be from 1 to {MAX_SPEEDUP}, not {min_speedup}.")
    if min_speedup and has_budget:
        raise TersaError("--min-speedup takes the place of an accuracy budget. Give one or the other.")


def check_output(output: Path, resume: bool, force: bool, target: Target) -> bool:
    """Whether the folder may be replaced. To resume the job that made it is to ask for that."""
    check_destination(output, force or resume, names={MANIFEST, WEIGHTS, "report.json", "report.html", *target.files})
    has_work = check_work_folder(output, force or resume)
    if resume and not (has_work or force) and (output / MANIFEST).exists():
        raise TersaError(f"{output} has no {work_folder(output)} to resume from. Restore that, or add --force.")
    return force or resume


def check_tier(tier: Tier, target: Target, reducer: str | None, fallback: bool) -> None:
    """Refuses options that this model cannot follow."""
    if tier.fitted and reducer:
        raise TersaError("This model's weights are fitted to its reduction, so leave out --reducer.")
    if tier.number == 3 and reducer:
        raise TersaError(f"Leave out --reducer, which is for vision transformers. {tier.explanation}")
    if tier.number > 1 and (fallback or tier.signature) and target.low_precision != "int8":
        raise TersaError(
            "A model that is traced, in whole or in part, is made only for the CPU. Choose another target."
        )


def served_batch(batch: int, tier: Tier) -> int:
    """An ONNX file with a fixed batch is timed at that size, as fewer images would take it as long."""
    fixed = (tier.signature and tier.signature.batch) or 1
    if batch % fixed:
        notice(f"The file takes {fixed} images at a time, so it is made for that batch size", always=True)
    return fixed if batch % fixed else batch


def cascade_limits(
    task: InferenceTask, target: Target, draft: "bool | Model", fallback: bool, tolerance: Tolerance
) -> tuple[bool, str]:
    """Returns whether the model can have only one stage, and why it can have no draft, if it cannot."""
    if not task.drafts:
        one_stage, reason = True, f"A draft must know when it is sure, which the task {task.name} does not show."
    elif draft is False or tolerance["max_drop"] == 0:
        one_stage, reason = True, "It was turned off, or the budget is zero."
    elif fallback and not target.cascades:
        one_stage, reason = True, "On a GPU, a draft ships only with --no-fallback."
    elif task.spec.preprocess.in_bands:
        one_stage, reason = False, "Drafts are made only for grey and RGB images."
    else:
        return False, ""
    if not (isinstance(draft, bool) and fallback):
        raise TersaError(f"Leave out {'--no-fallback' if isinstance(draft, bool) else '--draft'}. {reason}")
    return one_stage, reason
