"""Which options of `speedup` this model can follow."""

from tersa.deploy.atomic import check_destination
from tersa.errors import TersaError
from tersa.jobs.speedup.request import Request
from tersa.jobs.speedup.subject import Subject
from tersa.measure.operations import count_parameters
from tersa.models.any_spec import signature_of
from tersa.progress import notice

BYTES_PER_PARAMETER = 9  # in the saved folder: int8, and float32 twice


def check_options(request: Request, subject: Subject) -> None:
    """Refuses those that this model cannot follow."""
    if subject.fitted and request.reducer:
        raise TersaError("This model's weights are fitted to its reduction or its attention, so leave out --reducer.")
    if subject.tier == 3 and request.reducer:
        raise TersaError(f"Leave out --reducer, which is for vision transformers. {subject.explanation}")
    if not (request.target.takes_traced or subject.vit or subject.network):
        _check_draft_alone(request, subject)
    if request.folder:
        check_destination(request.folder, request.replaces, BYTES_PER_PARAMETER * count_parameters(subject.task.spec))


def _check_draft_alone(request: Request, subject: Subject) -> None:
    spec, name = subject.original.spec, request.target.name
    if spec.detects or signature_of(spec):
        raise TersaError(f"The target {name} takes no detector and no ONNX file. Choose another target.")
    if request.fallback:
        raise TersaError(
            f"The target {name} takes plain ViTs and timm's CNNs, and this model is neither. Choose another target, "
            "or ship only a draft of it with --no-fallback."
        )


def served_batch(request: Request, subject: Subject) -> int:
    """An ONNX file with a fixed batch is timed at that size, as fewer images would take it as long."""
    signature = signature_of(subject.original.spec)
    fixed = (signature and signature.batch) or 1
    if request.batch % fixed:
        notice(f"The file takes {fixed} images at a time, so it is made for that batch size", always=True)
    return fixed if request.batch % fixed else request.batch


def cascade_limits(request: Request, subject: Subject) -> tuple[bool, str]:
    """Returns whether the model can have only one stage, and why it can have no draft, if it cannot."""
    task, draft = subject.task, request.draft
    if not task.drafts:
        one_stage, reason = True, f"Only labels could certify a draft, and this task, {task.name}, has none."
    elif draft is False or request.plain_int8 or subject.tolerance["max_drop"] == 0:
        one_stage, reason = True, "It was turned off, or the budget is zero."
    elif task.spec.preprocess.in_bands:
        one_stage, reason = not task.decides, "Drafts are made only for grey and RGB images."
    else:
        return False, ""
    if not (isinstance(draft, bool) and request.fallback):
        raise TersaError(f"Leave out {'--no-fallback' if isinstance(draft, bool) else '--draft'}. {reason}")
    return one_stage, reason
