"""The tokens' places in an ONNX graph. It follows `models/positions.py` step by step."""

from typing import NamedTuple

import numpy as np
import torch
from onnx import TensorProto
from onnx_ir import Value
from torch import Tensor

from tersa.graph.writer import Writer
from tersa.models.positions import PREFIX_PAIRS, bias_rows, coordinates, patch_rotations
from tersa.models.vit import ViT


class Placed(NamedTuple):
    rotation: Value | None = None
    offsets: Value | None = None


class PositionWriter:
    def __init__(self, writer: Writer, vit: ViT) -> None:
        self.op, self.slice, self.vit, self.arch = writer.op, writer.slice, vit, vit.spec.architecture
        self.holders: Value | None = None
        self.known: dict[tuple[Value | None, int], Placed] = {}  # blocks between two reductions share their places

    def follow(self, destinations: Value, protected: int) -> None:
        if not self.arch.follows_patches:
            return
        moved = self.slice(destinations, protected)
        moved = self.op("Max", self.op("Sub", moved, protected), -1)
        if self.holders:  # an index of -1 reads the last entry, which says that the patch stays dropped
            moved = self.op("GatherElements", self.op("Pad", moved, [0, 0, 0, 1], -1), self.holders, axis=1)
        self.holders = moved

    def placed(self, protected: int, length: int) -> Placed:
        if (key := (self.holders, protected)) not in self.known:
            rotation = self.arch.rotary and self.rotation(protected, length - protected)
            offsets = self.offsets(protected, length - protected) if self.arch.relative_bias else None
            self.known[key] = Placed(rotation, offsets)
        return self.known[key]

    def rotation(self, protected: int, count: int) -> Value:
        assert self.vit.rotary is not None
        turned = self.token_means(patch_rotations(self.vit.rotary, coordinates(self.arch.grid)), count)
        still = torch.zeros(protected + count, 2 * self.vit.rotary.shape[1])
        still[:protected, : self.vit.rotary.shape[1]] = 1
        return self.op("Add", self.op("Pad", turned, [0, protected, 0, 0, 0, 0]), still)

    def offsets(self, protected: int, count: int) -> Value:
        op, grid = self.op, self.arch.grid
        distances = bias_rows(grid) - PREFIX_PAIRS
        places = op("Round", self.token_means(coordinates(grid), count))
        codes = op("Cast", op("MatMul", places, np.array([[2 * grid[1] - 1], [1]], np.float32)), to=TensorProto.INT64)
        among_patches = op("Sub", op("Add", codes, distances // 2), op("Transpose", codes, perm=[0, 2, 1]))
        with_prefix = np.zeros((protected + count,) * 2, np.int64)
        with_prefix[:protected], with_prefix[:, :protected] = distances, distances + 1
        with_prefix[:protected, :protected] = distances + 2
        return op("Add", op("Pad", among_patches, [0, protected, protected, 0, 0, 0]), with_prefix)

    def token_means(self, per_patch: Tensor, count: int) -> Value:
        op = self.op
        if self.holders is None:
            return op("Identity", per_patch[None])
        same = op("Equal", op("Unsqueeze", self.holders, [1]), np.arange(count, dtype=np.int64)[:, None])
        members = op("Cast", same, to=TensorProto.FLOAT)
        return op("Div", op("MatMul", members, per_patch), op("Max", op("ReduceSum", members, [2]), np.float32(1)))

    def in_place(self, x: Value) -> Value:
        prefix, patches = self.slice(x, stop=self.arch.prefix), self.slice(x, self.vit.spec.protected[-1])
        if self.arch.tokens_read:
            return prefix
        if self.holders:
            rows = self.op("Unsqueeze", self.op("Add", self.holders, 1), [2])
            patches = self.op("GatherND", self.op("Pad", patches, [0, 1, 0, 0, 0, 0]), rows, batch_dims=1)
        return self.op("Concat", prefix, patches, axis=1) if self.arch.prefix else patches
