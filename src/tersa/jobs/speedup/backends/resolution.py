"""A segmenter that works on a smaller picture inside its file. What it takes and gives keeps its size."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from onnx import helper
from torch import Tensor, nn

from tersa.adapt.source import FunctionModule
from tersa.deploy.traced import Traced, trace_module
from tersa.models.rebuild import at_grid
from tersa.models.spec import Step
from tersa.models.vit import ViT

SCALES = 0.875, 0.75, 0.625, 0.5  # of the picture's side

Size = tuple[int, int]


def smaller_sizes(size: Size, steps: Size) -> list[Size]:
    """Lists the sizes to try, from the largest down. Each side is a multiple of its step."""
    rounded = np.maximum(np.round(np.outer(SCALES, size) / steps), 1).astype(int) * steps
    return [one for one in dict.fromkeys((int(height), int(width)) for height, width in rounded) if one < size]


def resizing(source: tuple[int, ...], target: tuple[int, ...]) -> Traced:
    """Bilinear, along whichever axes differ."""
    node = helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear")
    sizes = {"sizes": np.array(target, np.int64)}
    return Traced([node], sizes, {"x": source, "y": target}, frozenset("xy"), "x", "y")


def vit_at(vit: ViT, size: Size) -> ViT:
    """Runs a ViT at this size. Its tokens are interpolated back to the grid that the user's head expects."""
    arch, wrapper = vit.spec.architecture, vit.spec.wrapper
    assert wrapper and wrapper.after
    grid = size[0] // arch.patch_size[0], size[1] // arch.patch_size[1]

    def spread(tokens: Tensor) -> Tensor:
        patches = tokens[:, arch.prefix :].mT.unflatten(2, grid)
        return torch.cat(
            [tokens[:, : arch.prefix], F.interpolate(patches, arch.grid, mode="bilinear").flatten(2).mT], 1
        )

    shrinking = _step(lambda x: F.interpolate(x, size, mode="bilinear"), (arch.channels, *arch.image_size))
    before = _joined(wrapper.before, shrinking) if wrapper.before else shrinking
    after = _joined(_step(spread, (arch.prefix + grid[0] * grid[1], arch.width)), wrapper.after)
    return at_grid(vit, grid, replace(wrapper, before=before, after=after))


def _step(run: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> Step:
    example = torch.zeros(1, *shape)
    return Step(
        run, trace_module(FunctionModule(nn.Identity(), lambda _, x: run(x)), example), tuple(run(example).shape[1:])
    )


def _joined(first: Step, second: Step) -> Step:
    return Step(lambda x: second.run(first.run(x)), first.traced.followed_by(second.traced), second.shape)
