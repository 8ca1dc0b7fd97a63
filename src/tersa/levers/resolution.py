"""A segmenter or a detector that works on a smaller picture inside its file. Its ends stay as they are."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from onnx_ir import Graph
from torch import Tensor, nn

from tersa.adapt.detectors.modules import for_size
from tersa.adapt.source import FunctionModule
from tersa.graph.checks import CHECKED_BATCH
from tersa.graph.from_module import TRACED_OPSET, trace_module
from tersa.graph.from_original import original_graph
from tersa.graph.nodes import static_shape
from tersa.graph.writer import Writer, chained
from tersa.models.rebuild import at_grid
from tersa.models.spec import Step
from tersa.models.vit import ViT
from tersa.search.builder import Builder
from tersa.search.plan import Lever
from tersa.targets.design import Variant

SCALES = 0.875, 0.75, 0.625, 0.5  # of the picture's side
USUAL_STRIDE = 32  # a network that joins its maps needs sides that its stride divides

Size = tuple[int, int]


@dataclass(frozen=True)
class Resolution(Lever):
    title = "Lower resolution"

    size: Size

    @classmethod
    def concerns(cls, builder: Builder) -> bool:
        return builder.task.resizes

    @classmethod
    def obstacle(cls, builder: Builder) -> str | None:
        return None if next(cls.options(builder), None) else "The model takes no smaller picture."

    @classmethod
    def options(cls, builder: Builder) -> Iterator[Self]:
        if builder.vit:
            arch = builder.vit.spec.architecture
            yield from map(cls, smaller_sizes(arch.image_size, arch.patch_size) if arch.pooling == "tokens" else [])
            return
        crop = builder.spec.preprocess.crop
        height, width = (min(math.gcd(side, USUAL_STRIDE), math.ceil(side / 4)) for side in crop)
        for lever in map(cls, smaller_sizes(crop, (height, width))):
            try:  # nothing else shows whether a model takes a size
                lever.apply(builder.root, builder)
            except Exception:  # from the model's own code
                return
            yield lever

    def apply(self, variant: Variant, builder: Builder) -> Variant:
        if builder.vit is None:
            return builder.remembered(self, partial(_traced_at, variant, self.size, builder))
        smaller = builder.remembered(self, partial(vit_at, builder.vit, self.size))
        return variant.with_vit(smaller.reduced(variant.module.spec.reduction))

    def words(self, builder: Builder) -> str:
        return f"at {self.size[0]}×{self.size[1]} px"

    def facts(self, builder: Builder) -> dict[str, Any]:
        return {"size": list(self.size)}


def smaller_sizes(size: Size, steps: Size) -> list[Size]:
    """Lists the sizes to try, from the largest down. Each side is a multiple of its step."""
    rounded = np.maximum(np.round(np.outer(SCALES, size) / steps), 1).astype(int) * steps
    return [one for one in dict.fromkeys((int(height), int(width)) for height, width in rounded) if one < size]


def _traced_at(whole: Variant, size: Size, builder: Builder) -> Variant:
    def restored(output: Tensor) -> Tensor:
        if spec.detects:
            return output * output.new_tensor([*(np.divide(spec.preprocess.crop, size)[::-1].tolist() * 2), 1, 1])
        return F.interpolate(output, spec.output_shape[1:], mode="bilinear")

    def forward(module: nn.Module, pixels: Tensor) -> Tensor:
        return restored(original.forward(module, F.interpolate(pixels, size, mode="bilinear")))

    original, spec = for_size(whole.module, size), whole.module.spec
    pixels = F.interpolate(torch.from_numpy(builder.images.batch(CHECKED_BATCH)), size, mode="bilinear")
    shape = original(pixels[:1]).shape[1:]  # which fails sooner than a trace
    small = original_graph(original, pixels.numpy(), builder.threads, not builder.target.branches)
    shrinking = _resizing((1, *spec.preprocess.shape), static_shape(small.inputs[0]))
    growing = _step(restored, shape).traced if spec.detects else _resizing((1, *shape), (1, *spec.output_shape))
    graph = chained(shrinking, small, growing)
    return Variant(replace(original, forward=forward), lambda: graph, whole.precision)


def _resizing(source: tuple[int, ...], target: tuple[int, ...]) -> Graph:
    """Bilinear, along whichever axes differ."""
    writer = Writer.new(source, TRACED_OPSET)
    sizes = writer.op("Concat", writer.op("Shape", writer.input, end=1), target[1:], axis=0)
    return writer.finish(writer.op("Resize", writer.input, None, None, sizes, mode="linear"), target)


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
    return Step(lambda x: second.run(first.run(x)), chained(first.traced, second.traced), second.shape)
