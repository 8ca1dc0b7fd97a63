"""A linear layer in int8. Its input is first centred and smoothed, where that is free or pays."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tersa.graph.layers import Layer, norm_before
from tersa.graph.rounding import BLOCK, as_int8, block_moments, rounded, weight_scales

SAMPLED_ROWS, MOMENT_ROWS = 32, 256  # of each image
RANGE_QUANTILE = 0.9  # of the images' extremes. A network's few large activations matter, so little is clipped.
QUIETEST = 0.5  # of the median channel; one that is quieter on these few images may not be so on others
PAYS = 0.75  # the share of a layer's rounding noise that may be left, after a step that takes a pass over its input
TOKEN_PAYS = 0.5  # the same for a scale per token, which takes three

# How an input is rounded: with one scale, with one for each token where that pays, or twice, which gives 16 bits.
Inputs = Literal["by image", "by token", "twice"]


@dataclass(frozen=True)
class Int8Linear:
    """y = quantise(x · smoothing + shift) @ (levels · scale) + bias."""

    levels: np.ndarray  # (in, out) int8
    scale: np.ndarray  # (out,)
    bias: np.ndarray  # (out,)
    smoothing: np.ndarray  # (in,)
    shift: np.ndarray  # (in,)
    static: np.ndarray  # the step and the zero point of its input; it is empty if they are found on each call
    floor: np.ndarray  # the least peak that a token is divided by; it is empty if a scale per token would not pay
    token_bias: np.ndarray  # (out,), the bias with that scale
    fine_bias: np.ndarray  # (out,), the bias for an input that is rounded twice


class Transform(NamedTuple):
    centre: Tensor
    smoothing: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return (x - self.centre) * self.smoothing


def static_range(extremes: Tensor) -> np.ndarray:
    """Chooses the step and the zero point, from each image's least and greatest value."""
    below, above = (extremes * torch.tensor([-1, 1])).quantile(RANGE_QUANTILE, 0).clamp_min(0).tolist()
    step = max((below + above) / 255, 1e-9)
    return np.array([step, round(below / step)], np.float32)


class LinearInputs:
    """What the layers that read one value must know of it, from the calibration images."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers, self.weight = layers, torch.from_numpy(np.concatenate([layer.weight for layer in layers]))
        self.total, self.count, self.rows = torch.zeros(self.weight.shape[1]), 0, 0
        self.moments = block_moments(self.total[None])
        self.origin = self.total  # of the moments; near the mean, so that float32 does not lose a small spread
        self.extremes, self.samples = list[Tensor](), list[Tensor]()

    def add(self, x: Tensor) -> None:
        """Takes one image's."""
        x = x.reshape(-1, x.shape[-1])
        self.rows = len(x)
        self.extremes.append(torch.stack(x.aminmax(dim=0)))
        x = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(self.count))[:MOMENT_ROWS]]
        self.samples.append(x[:SAMPLED_ROWS].clone())
        self.origin = self.origin if self.count else x.mean(0)
        x = x - self.origin
        self.total, self.count = self.total + x.sum(0), self.count + len(x)
        for moment, added in zip(self.moments, block_moments(x), strict=True):
            moment += added

    def quantized(self, static: bool) -> dict[str, Int8Linear]:
        """By each layer's name. The bias takes up the mean error of both roundings."""
        transform, offset = self.best_transform(), self.total / self.count
        weight, paired = self.weight / transform.smoothing, not static
        scale = weight_scales(weight, paired)
        blocks = zip(self.moments, offset.split(BLOCK), transform.smoothing.split(BLOCK), strict=True)
        covariances = [(moment / self.count - mu.outer(mu)) * s.outer(s) for moment, mu, s in blocks]
        levels = rounded(weight / scale[:, None], covariances, paired)

        samples, extremes = transform(torch.stack(self.samples)), self.ranges(transform)
        fixed = static_range(extremes) if static else np.zeros(0, np.float32)
        by_image = _static_error(samples, fixed) if static else _error(samples, _steps(extremes)[:, None, None])
        floor, by_token = _with_token_scales(samples)
        pays = not static and by_token.square().mean() < TOKEN_PAYS * by_image.square().mean()
        floor = floor if pays else floor[:0]

        def bias(errors: Tensor) -> np.ndarray:
            mean = self.origin + offset
            exact = self.weight @ mean + torch.from_numpy(np.concatenate([layer.bias for layer in self.layers]))
            return (exact - scale * (levels @ (transform(mean) + errors.mean((0, 1))))).numpy()

        shared = transform.smoothing.numpy(), (-transform.centre * transform.smoothing).numpy(), fixed
        ends = np.cumsum([len(layer.weight) for layer in self.layers])[:-1]
        biases = map(bias, (by_image, by_token, torch.zeros_like(by_image)))
        parts = (np.split(one, ends) for one in (as_int8(levels), scale.numpy(), *biases))
        return {
            layer.name: Int8Linear(own.T.copy(), steps, plain, *shared, floor, *finer)
            for layer, own, steps, plain, *finer in zip(self.layers, *parts, strict=True)
        }

    def best_transform(self) -> Transform:
        """Smoothing (arXiv 2211.10438) trades each channel's size against that of its weights."""
        low, high = torch.stack(self.extremes).unbind(1)
        low, high = low.quantile(1 - RANGE_QUANTILE, 0), high.quantile(RANGE_QUANTILE, 0)

        def smoothed(centre: Tensor) -> Transform:
            size, norm = torch.maximum(high - centre, centre - low), self.weight.norm(dim=0)
            size, norm = (one.clamp_min(QUIETEST * float(one.median()) + 1e-12) for one in (size, norm))
            smoothing = (norm / size).sqrt()
            return Transform(centre, smoothing / smoothing.median())

        zeros, norm = torch.zeros_like(low), norm_before(self.layers[0].input)
        forms = [Transform(zeros, zeros + 1), smoothed(zeros), smoothed((low + high) / 2)]
        free = 0 if norm is None else 2 if norm.op_type == "LayerNormalization" else 1  # steps that fold into it
        costs = [self.noise(form) / PAYS ** max(steps - free, 0) for steps, form in enumerate(forms)]
        return forms[int(np.argmin(costs))]

    def ranges(self, transform: Transform) -> Tensor:
        """Each image's least and greatest value."""
        low, high = transform(torch.stack(self.extremes)).unbind(1)
        return torch.stack([low.amin(1), high.amax(1)], 1)

    def noise(self, transform: Transform) -> float:
        """In proportion to the squared error that rounding the input and the weights gives the output."""
        weight, spread = self.weight / transform.smoothing, torch.cat(self.samples).std(0, correction=0)
        of_input = _steps(self.ranges(transform)).square().mean() * weight.square().sum()
        of_weights = weight_scales(weight, True).square().sum() * (spread * transform.smoothing).square().sum()
        return float(of_input + of_weights / 2)  # compensation takes off about half


def _steps(extremes: Tensor) -> Tensor:
    """As DynamicQuantizeLinear finds them."""
    return ((extremes[:, 1].clamp_min(0) - extremes[:, 0].clamp_max(0)) / 255).clamp_min(1e-12)


def _with_token_scales(samples: Tensor) -> tuple[np.ndarray, Tensor]:
    """The floor of the tokens' peaks, and the errors. A floor at the usual depth below zero spares a pass for that."""
    floor = samples.amin(2).neg().clamp_min(1e-6).median()
    peaks = samples.amax(2, keepdim=True).clamp_min(floor)
    extremes = torch.stack((samples / peaks).flatten(1).aminmax(dim=1), 1)
    return floor[None].numpy(), _error(samples, peaks * _steps(extremes)[:, None, None])


def _error(x: Tensor, step: Tensor) -> Tensor:
    return (x / step).round() * step - x


def _static_error(x: Tensor, fixed: np.ndarray) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(x, float(fixed[0]), int(fixed[1]), 0, 255) - x
