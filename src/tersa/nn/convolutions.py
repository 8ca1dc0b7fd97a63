"""Convolutions that the small vision models share. timm's `reparameterize_model` calls each `fuse`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval


class ConvNorm(nn.Module):
    """A convolution, then BatchNorm whose gain starts at `gain`."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        nn.init.constant_(self.norm.weight, gain)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))

    def fuse(self) -> nn.Conv2d:
        return fuse_conv_bn_eval(self.conv.eval(), self.norm.eval())


class MixedDepthwise(nn.Module):
    """Equal groups of channels, each with a kernel size of its own, run as one convolution.

    A `causal` one is for a sequence laid out as a row: each position reads itself and those before it.
    """

    def __init__(self, channels: int, kernels: Sequence[int], causal: bool = False) -> None:
        super().__init__()
        self.causal, self.size, width = causal, max(kernels), channels // len(kernels)
        self.kernels = nn.ParameterList(
            nn.init.kaiming_uniform_(torch.empty(width, 1, 1 if causal else k, k), nonlinearity="linear")
            for k in kernels
        )

    def forward(self, x: Tensor) -> Tensor:
        margin = self.size // 2
        if self.causal:
            kernel = torch.cat([F.pad(own, (self.size - own.shape[3], 0)) for own in self.kernels])
            return F.conv2d(F.pad(x, (self.size - 1, 0)), kernel, groups=len(kernel))
        kernel = torch.cat([F.pad(own, [margin - own.shape[3] // 2] * 4) for own in self.kernels])
        if x.shape[2] == 1:  # the other rows would meet only padding
            return F.conv2d(x, kernel[:, :, margin : margin + 1], padding=(0, margin), groups=len(kernel))
        return F.conv2d(x, kernel, padding=margin, groups=len(kernel))


class Depthwise(nn.Conv2d):
    def __init__(self, channels: int, kernel: int, stride: int = 1) -> None:
        super().__init__(channels, channels, kernel, stride, kernel // 2, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        # A stride past the map's side changes no output, but in bfloat16 oneDNN then returns garbage as the gradient.
        stride = [min(step, side) for step, side in zip(self.stride, x.shape[2:], strict=True)]
        return F.conv2d(x, self.weight, self.bias, stride, self.padding, groups=self.groups)
