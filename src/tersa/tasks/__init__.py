"""What a model's outputs mean. That decides its rows in `predict`, its score in `eval` and its budget in `speedup`."""

from collections.abc import Iterable

from tersa.errors import TersaError
from tersa.models.any_spec import AnySpec
from tersa.models.outputs import SOFTMAXES
from tersa.progress import caution, notice
from tersa.tasks.base import InferenceTask
from tersa.tasks.classify import Classify
from tersa.tasks.detect import Detect
from tersa.tasks.embedding import Embedding
from tersa.tasks.features import Features
from tersa.tasks.multilabel import Multilabel
from tersa.tasks.regression import Regression
from tersa.tasks.segment import Segment

TASKS: dict[str, type[InferenceTask]] = {
    task.name: task for task in (Classify, Multilabel, Regression, Embedding, Features, Segment, Detect)
}


def check_task(name: str | None) -> None:
    """Refuses an unknown --task."""
    if name is not None and name not in TASKS:
        raise TersaError(f"There is no task named {name!r}. Choose from: {', '.join(TASKS)}.")


def find_task(spec: AnySpec, chosen: str | None = None) -> InferenceTask:
    """The user's choice, else what the model states, else the likeliest reading of its outputs."""
    if spec.detects:
        if chosen not in (None, Detect.name):
            raise TersaError("This model is a detector, whose outputs are boxes. Leave --task out.")
        return Detect(spec, "")
    if chosen:
        return TASKS[chosen](spec, f", though the model states {spec.task}" if spec.task not in (None, chosen) else "")
    if not spec.task and len(shape := spec.output_shape) > 1:
        one_per_pixel = shape == spec.preprocess.crop or (len(shape) == 3 and 1 in (shape[0], shape[2]))
        return (Regression if one_per_pixel else Features)(spec, None)
    if spec.task or not spec.outputs:
        return TASKS[spec.task or Embedding.name](spec, ", as the model states" if spec.task else "")
    if spec.activation in SOFTMAXES:
        return Classify(spec, ", as the model ends in a softmax")
    likeliest = Embedding if spec.labels is None else Multilabel if spec.outputs == 1 or spec.activation else Classify
    return likeliest(spec, None)


def introduced(spec: AnySpec, chosen: str | None, notes: Iterable[str] = ()) -> InferenceTask:
    """The task, once the user has been told of it, and of all else that was assumed about the model."""
    task = find_task(spec, chosen)
    (caution if task.basis is None else notice)(task.introduction)
    for note in notes:
        caution(note)
    return task
