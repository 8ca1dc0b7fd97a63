"""A ViT of another form, from the weights of one that exists."""

import torch
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.models.positions import resampled_places, resampled_positions
from tersa.models.preprocess import Preprocess
from tersa.models.spec import Architecture, PositionTable, Spec, Wrapper
from tersa.models.swapped import under_other_names
from tersa.models.vit import ViT

MAX_PATCHES = 16_384
REGISTER_NOISE = 0.02


def at_image_size(spec: Spec, side: int) -> Spec:
    """Returns the spec for square pictures of this side."""
    return with_input(spec, spec.preprocess.at_size(side))


def with_input(spec: Spec, preprocess: Preprocess) -> Spec:
    """Returns the spec for pictures of the size that this preprocessing gives."""
    arch, size = spec.architecture, "×".join(map(str, dict.fromkeys(preprocess.crop)))
    if any(side % patch for side, patch in zip(preprocess.crop, arch.patch_size, strict=True)):
        raise TersaError(
            f"image-size must be a multiple of this model's patch size, {max(arch.patch_size)}, not {size}."
        )
    arch = arch.model_copy(update={"image_size": preprocess.crop})
    if arch.patches > MAX_PATCHES:
        raise TersaError(f"An image-size of {size} gives {arch.patches:,} patches, and the limit is {MAX_PATCHES:,}.")
    return spec.model_copy(update={"architecture": arch, "preprocess": preprocess})


def rebuilt(vit: ViT, spec: Spec) -> tuple[ViT, set[str]]:
    """A model of `spec` with a copy of each weight that carries over, and the names of those that start afresh."""
    old, new = vit.spec.architecture, spec.architecture
    model, weights = ViT(spec), _weights_for(vit, new)
    if model.register is not None and vit.register is None:
        weights["register"] = _first_register(vit)
    stale = ["head.", "aggregation.pointwise."] if spec.labels != vit.labels else []
    if spec.reduction.reducer != vit.spec.reduction.reducer:
        stale += [f"blocks.{index}.reducer." for index in range(len(vit.blocks))]
    if new.mixing and not old.mixing:
        weights |= under_other_names(weights, old.depth)
    elif getattr(new.mixing, "attention", None) != getattr(old.mixing, "attention", None):
        stale += [f"blocks.{index}.attention." for index in range(old.depth)]
    return model.eval(), load_matching(model, weights, stale)


def at_grid(vit: ViT, grid: tuple[int, int], wrapper: Wrapper) -> ViT:
    """The same weights, shared, for another number of patches, to which the wrapper brings the picture."""
    arch = vit.spec.architecture
    arch = arch.model_copy(update={"image_size": (grid[0] * arch.patch_size[0], grid[1] * arch.patch_size[1])})
    spec = vit.spec.model_copy(update={"architecture": arch, "wrapper": wrapper})
    return ViT.from_weights(spec, _weights_for(vit, arch))


def _weights_for(vit: ViT, arch: Architecture) -> dict[str, Tensor]:
    weights, own = vit.state_dict(), vit.spec.architecture
    positions = resampled_positions(
        weights["positions"], own.any_size or PositionTable(grid=own.grid), arch.position_grid
    )
    return weights | {"positions": positions} | resampled_places(weights, own.grid, arch.grid)


def load_matching(model: nn.Module, weights: dict[str, Tensor], stale: list[str]) -> set[str]:
    """Loads the weights that fit, but for names that start with one of `stale`. Returns the names left unloaded."""
    wanted = {name: like.shape for name, like in model.state_dict().items() if not name.startswith(tuple(stale))}
    kept = {name: weight for name, weight in weights.items() if weight.shape == wanted.get(name)}
    return set(model.load_state_dict(kept, strict=False).missing_keys)


def _first_register(vit: ViT) -> Tensor:
    """The class token, moved a little by a position of its own. Without a class token, the mean position."""
    token = vit.prefix[:, :1] if vit.spec.architecture.class_token else vit.positions.mean(1, keepdim=True)
    # The same for every seed, so that what frozen blocks have computed serves them all.
    return token.detach() + REGISTER_NOISE * torch.randn(token.shape, generator=torch.Generator().manual_seed(0))
