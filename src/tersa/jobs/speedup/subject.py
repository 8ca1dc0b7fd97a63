"""The user's model, imported as far as Tersa can. That is its tier, which decides the levers that it gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tersa.adapt.from_cnn import network_of
from tersa.adapt.importer import import_vit
from tersa.adapt.probabilities import in_logits
from tersa.adapt.source import FunctionModule, Original
from tersa.adapt.wrapped import Split, split_around_backbone
from tersa.certify.budget import Tolerance
from tersa.data.boxes.canvas import canvas_for, own_sizes, usual_size
from tersa.deploy.result import checked_size
from tersa.errors import TersaError, Unsupported
from tersa.graph.from_module import trace_module
from tersa.jobs.speedup.request import Request
from tersa.kinds import Kind, resolve
from tersa.models.any_spec import signature_of
from tersa.models.bit_depth import read_pixel_range
from tersa.models.networks.base import Network
from tersa.models.outputs import OutputActivation
from tersa.models.picture import Picture
from tersa.models.spec import Reduction, Step, Wrapper
from tersa.models.vit import ViT
from tersa.options import refuse_options
from tersa.progress import notice
from tersa.tasks import find_task, introduced
from tersa.tasks.base import InferenceTask

OTHER_ENDS = (
    "The new file is not called as the original is. It takes `pixel_values`, and gives `detections` of shape "
    "(batch, 300, 6), with no further suppression to do: xmin, ymin, xmax, ymax, score and class, in its own pixels."
)
UNTRACED = {  # by whether it is a network of ours
    True: "It is imported as a network of feature maps, which allows {} and a draft.",
    False: "It is neither a plain ViT nor one of timm's CNNs, so this target can serve only a draft of it.",
}


class Imported(NamedTuple):
    original: Original  # a classifier's gives logits
    vit: ViT | None  # the same function, with no reduction unless its weights were fitted to one
    explanation: str
    activation: OutputActivation | None = None  # that the user's model ends in


@dataclass(frozen=True)
class Subject:
    """Its specs state the task, as the saved model states the one that it was certified for."""

    kind: Kind
    original: Original
    vit: ViT | None
    explanation: str
    activation: OutputActivation | None
    task: InferenceTask
    tolerance: Tolerance
    draft: Kind | None  # the model that the user named for that
    usual_size: tuple[int, int]  # of the original's own input, where that varies with the picture
    network: Network | None  # the original as ours, for a target that takes no trace

    @property
    def tier(self) -> int:
        return 3 if self.vit is None else 2 if self.vit.spec.wrapper else 1

    @property
    def fitted(self) -> bool:
        """Whether the weights were trained with a reduction."""
        return bool(self.vit and self.vit.spec.fitted)

    @property
    def inputs(self) -> tuple[Path, ...]:
        return self.kind.paths + (self.draft.paths if self.draft else ())

    @property
    def notes(self) -> list[str]:
        fitted = "The model was trained with its reduction or attention, so that stays, and no other is searched for."
        return [*self.original.notes, *[fitted] * self.fitted]


def import_subject(request: Request, examples: Sequence[Picture]) -> Subject:
    """Resolves the model, once."""
    given = request.call.arguments
    kind = resolve(given["model_or_name"], **given["described"])
    kind.examples = examples
    draft = None if isinstance(request.draft, bool) else resolve(request.draft)
    request.check_output(kind.paths + (draft.paths if draft else ()))
    original, vit, explanation, activation = import_model(kind)
    task = introduced((original.stated(activation=activation) if activation else original).spec, kind.given.task)
    tolerance = task.tolerance(request.limits)
    preprocess = task.spec.preprocess.with_range(read_pixel_range(given["pixel_range"])).without_device_decoding()
    sizes = own_sizes(examples if preprocess.varies else (), preprocess)
    if preprocess.varies:
        preprocess = preprocess.on_canvas(canvas_for(sizes))
        original = original.noting(_canvas_note(preprocess.crop, sizes))
    stated = {"task": task.name, "labels": task.labels, "preprocess": preprocess}
    original = _with_min_score(original.stated(**stated), given["min_score"])
    vit = vit and ViT.from_weights(vit.spec.model_copy(update=stated), vit.state_dict())
    task = type(task)(original.spec, task.basis)
    task.read_labels_as(request.label_options)
    network = None
    if not request.target.takes_traced and (vit is None or vit.spec.wrapper):
        vit, network = None, network_of(original)
        explanation = UNTRACED[network is not None].format(request.target.rounding)
    subject = Subject(kind, original, vit, explanation, activation, task, tolerance, draft, usual_size(sizes), network)
    notice(f"Tier {subject.tier}. {explanation}")
    return subject


def _canvas_note(canvas: tuple[int, int], sizes: np.ndarray) -> str:
    text = f"The original gives each picture a size of its own, and the new file takes only {canvas[0]}×{canvas[1]}"
    if (sizes == canvas).all():
        return f"{text}, as these pictures have. Any other is padded or shrunk to that."
    return f"{text}. Pictures are padded or shrunk to that, and what this costs counts against the budget."


def _with_min_score(original: Original, min_score: float | None) -> Original:
    if not original.spec.detects:
        refuse_options("it is for detectors", min_score=min_score)
    return original if min_score is None else original.stated(min_score=min_score)


def import_model(kind: Kind) -> Imported:
    """Imports the whole model, or else the ViT in it, or else nothing."""
    try:
        source = kind.source()
        checked_size(source.spec)
        vit = import_vit(source, copied=not kind.given.named)  # a user may go on training a live module
        return Imported(source, _unreduced(vit), "It is imported as Tersa's own ViT, so every lever can apply.")
    except Unsupported:
        original = kind.original()
        checked_size(original.spec)
    task = find_task(original.spec, kind.given.task)
    if original.spec.detects:
        explanation = "It is a detector, which allows int8, a lower resolution and a draft."
        return Imported(original if original.library == "tersa" else original.noting(OTHER_ENDS), None, explanation)
    activation = original.spec.activation if task.decides else None
    if activation:
        if activation.endswith("softmax") and task.classes is None:
            raise TersaError("The model ends in a softmax, which gives each image one class. Leave out --task.")
        original = in_logits(original)
    if signature_of(original.spec):
        explanation = "It is an ONNX file, which allows int8 and a draft. The new file is called in the same way."
        return Imported(original, None, explanation, activation)
    try:
        if split := split_around_backbone(original):
            _check_stated(split, kind)
            explanation = f"The {split.backbone} in it is imported, so every lever can apply. The rest is traced."
            return Imported(original, _unreduced(_wrapped(split, original)), explanation, activation)
        reason = "It holds no vision transformer of a family that Tersa can import."
    except Unsupported as error:
        reason = error.cause
    return Imported(original, None, f"{reason} So it is traced as a whole, which allows int8 and a draft.", activation)


def _unreduced(vit: ViT) -> ViT:
    return vit if vit.spec.fitted else vit.reduced(Reduction(shortcut=False))


def _check_stated(split: Split, kind: Kind) -> None:
    if split.before and not (kind.given.preprocess or kind.given.has_statistics):
        raise TersaError(
            f"The module changes its input before its {split.backbone} gets it. So it could expect that backbone's "
            "usual preprocessing, or do a part of it itself. State its input with --mean and --std."
        )


def _wrapped(split: Split, original: Original) -> ViT:
    def step(module: FunctionModule, shape: tuple[int, ...]) -> Step:
        run = partial(_in_float32, module)
        try:
            x = torch.zeros(1, *shape)
            return Step(run, trace_module(module, x), tuple(run(x).shape[1:]))
        except TersaError as error:
            raise Unsupported(f"The part around its {split.backbone} does not export on its own.") from error

    arch, preprocess = split.vit.spec.architecture, original.spec.preprocess
    before = step(split.before, preprocess.shape) if split.before else None
    wrapper = Wrapper(before, step(split.after, (arch.prefix + arch.patches, arch.width)))
    return ViT.from_weights(
        split.vit.spec.model_copy(update={"wrapper": wrapper, "preprocess": preprocess}), split.vit.state_dict()
    )


def _in_float32(module: nn.Module, x: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return module(x.float())
