"""Drafts cut out of the full model: a smaller input, fewer blocks and fewer tokens."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.jobs.speedup.schedules import Schedule
from tersa.models.cascade import Draft
from tersa.models.positions import resampled_places
from tersa.models.spec import Architecture, DraftSpec, Reduction, Spec
from tersa.models.vit import ViT

TAPS = 3  # blocks that the head and the guard read
GUARDED_DEPTH = 1 / 3  # under the model's own head, the guard reads early blocks, which see how a picture was taken


def scaled_grid(arch: Architecture, scale: float) -> tuple[int, int]:
    return max(round(arch.grid[0] * scale), 1), max(round(arch.grid[1] * scale), 1)


def with_own_head(vit: ViT, scale: float, reducer: str, schedule: Schedule) -> Draft:
    """All of the blocks, so it knows every class."""
    last_tap = max(round(GUARDED_DEPTH * vit.spec.architecture.depth), 1)
    return _cut(vit, _smaller(vit.spec, scale, reducer, schedule), range(last_tap)[-TAPS:])


def with_new_head(vit: ViT, scale: float, reducer: str, schedule: Schedule) -> Draft:
    """One block more than the schedule has counts. Its head, yet to be fitted, reads all of them."""
    depth, spec = len(schedule) + 1, _smaller(vit.spec, scale, reducer, schedule)
    trunk = _changed(
        spec,
        depth=depth,
        final_norm="none",
        pooling="mean",
        pool_prefix=False,
        outputs=None,
        projection=None,
        cosine_head=False,
    )
    wrapper = trunk.wrapper and replace(trunk.wrapper, after=None)
    return _cut(vit, trunk.model_copy(update={"labels": None, "wrapper": wrapper}), range(depth))


def first_blocks(draft: Draft, depth: int) -> Draft:
    """Of a draft with a new head. The head starts afresh."""
    trunk = draft.spec.trunk
    reduction = trunk.reduction.model_copy(update={"schedule": trunk.reduction.schedule[: depth - 1]})
    trunk = _changed(trunk, depth=depth).model_copy(update={"reduction": reduction})
    return rebuilt(draft, {}, trunk=trunk, taps=tuple(range(depth)[-TAPS:]))


def with_mlp_width(draft: Draft, width: int, weights: dict[str, Tensor]) -> Draft:
    return rebuilt(draft, weights, trunk=_changed(draft.spec.trunk, mlp_width=width))


def rebuilt(draft: Draft, weights: dict[str, Tensor], **changes: Any) -> Draft:
    """With these weights and fields of its spec changed. It shares the other weights."""
    return assembled(draft.spec.model_copy(update=changes), draft.state_dict() | weights)


def with_wrapper(fields: dict[str, Any], full: Spec) -> DraftSpec:
    """From a draft's spec as JSON holds it, which is without the user's code."""
    wrapper = full.wrapper if fields["trunk"]["labels"] or not full.wrapper else replace(full.wrapper, after=None)
    return DraftSpec.model_validate(fields | {"trunk": fields["trunk"] | {"wrapper": wrapper}})


def _smaller(spec: Spec, scale: float, reducer: str, schedule: Schedule) -> Spec:
    (rows, columns), (height, width) = scaled_grid(spec.architecture, scale), spec.architecture.patch_size
    size = rows * height, columns * width
    preprocess = spec.preprocess.model_copy(update={"resize": size, "crop": size})
    reduction = Reduction(reducer=reducer, schedule=schedule)
    return _changed(spec, image_size=size).model_copy(update={"preprocess": preprocess, "reduction": reduction})


def _changed(spec: Spec, **architecture: Any) -> Spec:
    return spec.model_copy(update={"architecture": spec.architecture.model_copy(update=architecture)})


def _cut(vit: ViT, trunk: Spec, taps: range) -> Draft:
    own = vit.state_dict()
    own |= resampled_places(own, vit.spec.architecture.grid, trunk.architecture.grid)
    weights = {f"trunk.{name}": weight for name, weight in own.items()}
    # With the corners kept and no smoothing, the untrained draft is nearest to the original.
    positions = vit.positions.detach().mT.unflatten(2, vit.spec.architecture.grid)
    positions = F.interpolate(positions, trunk.architecture.grid, mode="bicubic", align_corners=True)
    weights["trunk.positions"] = positions.flatten(2).mT.contiguous()
    multilabel = vit.spec.task == "multilabel"
    return assembled(
        DraftSpec(trunk=trunk, taps=tuple(taps), classes=len(vit.labels or ()), multilabel=multilabel), weights
    )


def assembled(spec: DraftSpec, weights: dict[str, Tensor]) -> Draft:
    """Outside the trunk, a weight that is missing or of another shape starts at zero."""
    with torch.device("meta"):
        draft = Draft(spec)

    def find(name: str, like: Tensor) -> Tensor:
        fits = name in weights and weights[name].shape == like.shape
        return weights[name] if fits or name.startswith("trunk.") else torch.zeros(like.shape)

    draft.load_state_dict({name: find(name, like) for name, like in draft.state_dict().items()}, assign=True)
    return draft.eval()
