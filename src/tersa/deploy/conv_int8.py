"""A convolution's weights in int8, rounded so that each one makes up for the errors of those before it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.deploy.int8 import WEIGHT_LIMIT

POSITIONS = 200  # sampled from each image
BLOCK = 1152  # inputs whose correlations are kept together, which bounds the time and the memory
DAMPING = 0.05
LARGEST_BIAS = 2**30  # in steps, so that it fits 32 bits beside the sum


@dataclass(frozen=True)
class Int8Conv:
    weight: np.ndarray  # (out, in, height, width) int8
    scale: np.ndarray  # (out,)
    bias: np.ndarray  # (out,) int32, in steps of the scale times the input's step


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Returns a node's attributes by name."""
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


class ConvInputs:
    """The mean and the second moments of the patches that a convolution reads."""

    def __init__(self, node: onnx.NodeProto, shape: tuple[int, ...]) -> None:
        self.name, self.options, self.kernel = node.input[0], attributes(node), (shape[2], shape[3])
        self.groups, self.count = self.options.get("group", 1), 0
        self.total = torch.zeros(self.groups * shape[1] * shape[2] * shape[3])
        self.moments = (
            [torch.zeros(len(part), len(part)) for part in self.total.split(BLOCK)] if self.groups == 1 else []
        )

    def add(self, x: Tensor) -> None:
        top, left, bottom, right = self.options.get("pads", [0] * 4)
        padded = F.pad(x, (left, right, top, bottom))
        patches = F.unfold(padded, self.kernel, self.options.get("dilations", 1), 0, self.options.get("strides", 1))
        patches = patches.transpose(0, 1).flatten(1)
        order = torch.randperm(patches.shape[1], generator=torch.Generator().manual_seed(self.count))
        patches = patches[:, order[:POSITIONS]]
        self.total, self.count = self.total + patches.sum(1), self.count + patches.shape[1]
        for moment, part in zip(self.moments, patches.split(BLOCK), strict=False):
            moment.addmm_(part, part.T)


def quantized_conv(weight: Tensor, bias: Tensor, inputs: ConvInputs, input_step: float) -> Int8Conv:
    """Rounds a convolution's weights to int8. The bias takes up their mean error."""
    rows = weight.flatten(1)
    scale = torch.maximum(rows.abs().amax(1) / WEIGHT_LIMIT, bias.abs() / input_step / LARGEST_BIAS).clamp_min(1e-12)
    exact = rows / scale[:, None]
    levels = (
        torch.cat(list(map(compensated, exact.split(BLOCK, 1), inputs.moments)), 1) if inputs.moments else exact.round()
    )
    means = (inputs.total / inputs.count).view(inputs.groups, -1).repeat_interleave(len(rows) // inputs.groups, 0)
    steps = (bias / scale + ((exact - levels) * means).sum(1)) / input_step
    return Int8Conv(levels.view_as(weight).to(torch.int8).numpy(), scale.numpy(), steps.round().int().numpy())


def compensated(exact: Tensor, moments: Tensor) -> Tensor:
    """Rounds (out, in) weights so that the layer's output moves little, by LDLQ (arXiv 2307.13304)."""
    damped = moments / moments.diag().mean().clamp_min(1e-30) + DAMPING * torch.eye(len(moments))
    upper = torch.linalg.cholesky(damped.double().flip(0, 1)).flip(0, 1)
    feedback = (upper / upper.diag()).T.float().contiguous()
    columns, errors = exact.T.contiguous(), torch.zeros(exact.shape[::-1])
    for index, column in enumerate(columns):
        wanted = torch.addmv(column, errors[:index].T, feedback[index, :index])
        errors[index] = column - wanted.round_().clamp_(-WEIGHT_LIMIT, WEIGHT_LIMIT)
    return (columns - errors).round().T.contiguous()
