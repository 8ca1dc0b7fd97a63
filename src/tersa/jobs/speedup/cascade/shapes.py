"""Untrained drafts: from another, small model, or from the original's first blocks."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.models.build import new_network
from tersa.models.draft import COARSEST_STRIDE, Draft
from tersa.models.networks.base import Network, carry_over
from tersa.models.networks.detectors import Fcos
from tersa.models.positions import resampled_places
from tersa.models.preprocess import Preprocess
from tersa.models.rebuild import at_image_size, rebuilt
from tersa.models.spec import DraftSpec, Reduction, Spec
from tersa.models.vit import ViT
from tersa.tasks.base import InferenceTask

SHORTEST_SIDE = 32  # of a draft that is distilled
DETECTOR_STRIDE = 32
TAPS = 3  # of a ViT's blocks, that the guards read


def as_it_is(model: Network | ViT, task: InferenceTask) -> Draft | None:
    """Makes a draft of the model unchanged, if it has as many outputs as the original."""
    if model.spec.detects or task.spec.detects:
        return _around(model, task) if isinstance(model, Fcos) and model.labels == task.labels else None
    if not task.spec.outputs or model.spec.outputs != task.spec.outputs or getattr(model.spec, "clca", None):
        return None
    return _around(model, task)


def with_new_head(model: Network | ViT, task: InferenceTask) -> Draft:
    """Makes a draft at a smaller input, with a head of zeros for the original's outputs."""
    head = task.draft_head()
    limits = head.longest_side, max(task.spec.preprocess.crop), max(model.preprocess.crop)
    student = _resized(model, task, min(limits[:2] if head.dense else limits))
    for name, weight in () if head.dense else student.named_parameters():
        if name.startswith(("head.",) if isinstance(student, ViT) else student.classifier_names()):
            weight.detach().zero_()
    return _around(student, task)


def smaller(draft: Draft, task: InferenceTask) -> Draft | None:
    """A copy for about half as many pixels, if it takes such a size."""
    copy = _around(_resized(draft.trunk, task, round(0.7 * max(draft.spec.size))), task)
    if copy.decoder and draft.decoder:
        copy.decoder.load_state_dict(draft.decoder.state_dict())
    return None if copy.spec.size == draft.spec.size else copy


def _resized(model: Network | ViT, task: InferenceTask, longest: int) -> Network | ViT:
    """A copy with the original's outputs, or with no head if a decoder gives those."""
    head = task.draft_head()
    labels, unit = (None, COARSEST_STRIDE) if head.map else (task.labels, DETECTOR_STRIDE if head.detects else 1)
    if isinstance(model, ViT):
        patch = max(model.spec.architecture.patch_size)
        spec = _changed(at_image_size(model.spec, max(longest // patch, 1) * patch), outputs=task.spec.outputs)
        plain = {"labels": labels, "reduction": Reduction(), "clca": None, "fitted": False}
        with torch.random.fork_rng([]):
            return rebuilt(model, spec.model_copy(update=plain))[0]
    crop = task.spec.preprocess.crop
    height, width = (max(unit * round(side * longest / max(crop) / unit), SHORTEST_SIDE) for side in crop)
    preprocess = model.preprocess if model.spec.mixing else _at_size(model.preprocess, (height, width))
    detector = {"head": "fcos", "masks": False, "task": None} if head.detects else {}
    network = new_network(model.spec.model_copy(update={"labels": labels, "preprocess": preprocess} | detector))
    carry_over(model, network)
    return network


def first_blocks(vit: ViT, task: InferenceTask) -> Draft:
    """The first third of the blocks, on a picture of half the side. The head that reads them is yet to be fitted."""
    arch = vit.spec.architecture
    taps = _early_blocks(vit)
    depth, (rows, columns) = taps[-1] + 1, (max(side // 2, 1) for side in arch.grid)
    size = rows * arch.patch_size[0], columns * arch.patch_size[1]
    headless = {"final_norm": "none", "pooling": "mean", "pool_prefix": False, "outputs": None, "projection": None}
    headless["any_size"] = None
    trunk = _changed(
        vit.spec, image_size=size, depth=depth, head_widths=arch.head_widths[:depth], cosine_head=False, **headless
    )
    wrapper = vit.spec.wrapper and replace(vit.spec.wrapper, after=None)
    trunk = trunk.model_copy(update={"labels": None, "wrapper": wrapper, "preprocess": _at_size(vit.preprocess, size)})

    weights = vit.state_dict()
    weights |= resampled_places(weights, arch.grid, (rows, columns))
    # With the corners kept and no smoothing, the draft is nearest to the original.
    positions = vit.patch_positions().detach().mT.unflatten(2, arch.grid)
    positions = F.interpolate(positions, (rows, columns), mode="bicubic", align_corners=True)
    weights["positions"] = positions.flatten(2).mT.contiguous()
    return _draft(trunk, taps, weights, task)


def _around(model: Network | ViT, task: InferenceTask) -> Draft:
    """The guards read early maps or blocks, which see how a picture was taken."""
    if isinstance(model, ViT):
        depth = model.spec.architecture.depth
        reduction = model.spec.reduction.model_copy(update={"shortcut": depth > 1 and not task.draft_head().map})
        trunk = model.spec.model_copy(update={"reduction": reduction})
        return _draft(trunk, _early_blocks(model), model.state_dict(), task)
    if isinstance(model, Fcos):
        return _draft(model.spec, tuple(model.taps), model.state_dict(), task)
    modules = {name for name, _ in model.backbone.named_modules()}
    levels = dict.fromkeys(level["module"] for level in getattr(model.backbone, "feature_info", []))
    return _draft(model.spec, tuple(name for name in [*levels][:-1] if name in modules), model.state_dict(), task)


def _early_blocks(vit: ViT) -> tuple[int, ...]:
    """The last few of its first third."""
    return tuple(range(max(vit.spec.architecture.depth // 3, 1))[-TAPS:])


def _draft(trunk: Any, taps: tuple[Any, ...], weights: dict[str, Tensor], task: InferenceTask) -> Draft:
    spec = DraftSpec(trunk=trunk, taps=taps, **task.draft_head().fields)
    draft = Draft.blank(spec, task.spec.preprocess)
    draft.trunk.load_state_dict({name: weights[name] for name in draft.trunk.state_dict()}, assign=True)
    return draft.requires_grad_(False)


def _changed(spec: Spec, **architecture: Any) -> Spec:
    return spec.model_copy(update={"architecture": spec.architecture.model_copy(update=architecture)})


def _at_size(preprocess: Preprocess, size: tuple[int, int]) -> Preprocess:
    return preprocess.model_copy(update={"resize": size, "crop": size})
