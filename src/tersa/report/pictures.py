"""Pictures of which patches became one token."""

import numpy as np
import torch
from torch import Tensor, nn

from tersa.models.hooks import watching
from tersa.models.picture import in_three_colours
from tersa.models.positions import followed
from tersa.models.spec import Architecture
from tersa.models.vit import ViT


def token_groups(vit: ViT, pixels: np.ndarray) -> dict[int, np.ndarray]:
    """Finds which patch token holds each patch, or -1, after each reducing block. Blocks count from 1."""
    arch, moves = vit.spec.architecture, []

    reducers = {n: block.reducer for n, block in enumerate(vit.blocks, 1) if isinstance(block.reducer, nn.Module)}
    with torch.no_grad(), watching(reducers.values(), lambda _, __, reduced: moves.append(reduced.destinations)):
        vit(torch.from_numpy(pixels))
    holder: Tensor = torch.arange(arch.patches).expand(len(pixels), -1)
    stages = {}
    for number, destinations in zip(reducers, moves, strict=True):
        holder = followed(holder, destinations, vit.spec.protected[number - 1])
        stages[number] = holder.numpy()
    return stages


def token_picture(picture: np.ndarray, groups: np.ndarray, arch: Architecture) -> np.ndarray:
    """Draws each merged group in its mean colour, with an outline. Dropped patches go dark."""
    owner = groups.reshape(arch.grid).repeat(arch.patch_size[0], 0).repeat(arch.patch_size[1], 1)
    canvas = in_three_colours(picture)[: owner.shape[0], : owner.shape[1]].astype(np.float32)
    for group, patches in zip(*np.unique(groups, return_counts=True), strict=True):
        inside = owner == group
        if group < 0:
            canvas[inside] *= 0.15
        elif patches > 1:
            canvas[inside] = canvas[inside].mean(0)
    edges = (np.diff(owner, axis=0, prepend=owner[:1]) != 0) | (np.diff(owner, axis=1, prepend=owner[:, :1]) != 0)
    canvas[edges] = (canvas[edges] + 255) / 2
    return canvas.astype(np.uint8)


def token_pictures(vit: ViT, pictures: list[np.ndarray], pixels: np.ndarray) -> list[dict[str, np.ndarray]]:
    """Each picture, by caption: as it is, halfway through the reductions, and after them."""
    arch, schedule = vit.spec.architecture, vit.spec.reduction.schedule
    if arch.image_size != vit.preprocess.crop or not (stages := token_groups(vit, pixels) if schedule else {}):
        return []
    blocks = sorted({[*stages][len(stages) // 2], [*stages][-1]})
    return [
        {"Input": picture}
        | {f"{schedule[n - 1]} after block {n}": token_picture(picture, stages[n][index], arch) for n in blocks}
        for index, picture in enumerate(pictures)
    ]
