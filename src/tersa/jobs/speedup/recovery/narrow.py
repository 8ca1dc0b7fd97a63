"""Narrower attention heads, in closed form.

Keys are read only through queries, and values only through the output layer. So a low-rank projection of either folds
into the weights on both sides. With C the covariance of a head's keys or values, and G that of the gradient there,
dropping a direction costs its eigenvalue of CG.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from tersa.models.layers import Attention, Block
from tersa.models.vit import ViT

Kind = Literal["key", "value"]
Place = tuple[int, Kind]  # in which block

STEP = 8  # channels per head; kernels like multiples of it
ATTENTION_PRICE = 3  # its products stay in float32
PROBE_TEMPERATURE = 2.0


@dataclass
class _Moments:
    """Per head. Each token counts by the length of its gradient."""

    weight: Tensor | float = 0.0
    first: Tensor | float = 0.0
    second: Tensor | float = 0.0
    gradient: Tensor | float = 0.0

    def add(self, outputs: Tensor, heads: int, gradient: Tensor) -> None:
        x, g = (t.float().flatten(0, 1).unflatten(1, (heads, -1)).transpose(0, 1) for t in (outputs, gradient))
        weights = torch.linalg.vector_norm(g, dim=(0, 2))[:, None]
        self.weight += weights.sum()
        self.first += (x * weights).sum(1, keepdim=True)
        self.second += (x * weights).mT @ x
        self.gradient += g.mT @ g


@dataclass(frozen=True)
class _Spectrum:
    """Per head, x ≈ mean + decode @ encode @ (x − mean), with the directions in order of rising cost."""

    costs: Tensor  # (heads, d)
    decode: Tensor  # (heads, d, d)
    encode: Tensor  # (heads, d, d)
    mean: Tensor  # (heads, d, 1)

    @classmethod
    def of(cls, moments: _Moments) -> "_Spectrum":
        weight, first, second, gradient = (torch.as_tensor(t).cpu().double() for t in vars(moments).values())
        mean = first.mT / weight.clamp_min(1e-30)
        covariance = second / weight.clamp_min(1e-30) - mean @ mean.mT
        variances, axes = torch.linalg.eigh(covariance)
        spreads = variances.clamp_min(1e-4 * float(variances.mean()) + 1e-12).sqrt()[:, None]
        costs, directions = torch.linalg.eigh((axes * spreads).mT @ gradient @ (axes * spreads))
        return cls(costs.clamp_min(0), axes * spreads @ directions, (axes / spreads @ directions).mT, mean)

    def kept(self, width: int) -> tuple[Tensor, Tensor]:
        """Decode and encode for the dearest directions. Decode is orthonormal, so keys keep their distances."""
        basis = torch.linalg.qr(self.decode[..., -width:]).Q
        # A rotation spreads the variance over the channels again, which int8 needs.
        basis = (
            basis @ torch.linalg.qr(torch.randn(width, width, generator=torch.Generator().manual_seed(0))).Q.double()
        )
        return basis.float(), (basis.mT @ self.decode[..., -width:] @ self.encode[:, -width:]).float()


class Narrowing:
    """All the steps by which a model's heads could be narrowed, the cheapest for its saving first."""

    def __init__(self, vit: ViT, batches: Iterable[Tensor], autocast: torch.autocast) -> None:
        self.spectra = {place: _Spectrum.of(moments) for place, moments in _observe(vit, batches, autocast).items()}
        arch, steps = vit.spec.architecture, []
        for (index, kind), spectrum in self.spectra.items():
            tokens = vit.spec.protected[index] + vit.spec.reduction.steps(arch)[index][0]
            saving = 2 * tokens * arch.width + ATTENTION_PRICE * tokens**2
            costs = spectrum.costs.sum(0)
            for start in range(0, len(costs) - 2 * STEP + 1, STEP):
                cost = float(costs[start : start + STEP].sum())
                steps.append((cost / saving, start, cost, (index, kind)))
        self.steps: list[Place] = [place for *_, place in sorted(steps)]
        self.costs = torch.tensor([0, *(cost for _, _, cost, _ in sorted(steps))]).cumsum(0)  # by the steps taken

    def applied(self, vit: ViT, steps: int) -> ViT:
        """The model after the first `steps`. It shares the weights that they leave alone."""
        arch, weights, widths = vit.spec.architecture, vit.state_dict(), []
        for index, block in enumerate(vit.blocks):
            assert isinstance(block, Block)
            whole, changed = arch.head_widths_of(index), dict[str, Tensor]()
            key, value = (
                width - STEP * self.steps[:steps].count((index, kind))
                for kind, width in zip(get_args(Kind), whole, strict=True)
            )
            if key < whole[0]:
                changed |= _narrow_keys(block.attention, self.spectra[index, "key"], key)
            if value < whole[1]:
                changed |= _narrow_values(block.attention, self.spectra[index, "value"], value)
            weights |= {f"blocks.{index}.attention.{name}": weight.contiguous() for name, weight in changed.items()}
            widths.append((key, value))
        narrowed = arch.model_copy(update={"head_widths": tuple(widths)})
        return ViT.from_weights(vit.spec.model_copy(update={"architecture": narrowed}), weights)


def _observe(vit: ViT, batches: Iterable[Tensor], autocast: torch.autocast) -> dict[Place, _Moments]:
    """Sends random directions back from the output, spread as the distortion's curvature is."""
    vit = vit.reduced(vit.spec.reduction).requires_grad_(False)  # new modules, to take the hooks
    moments, noise = dict[Place, _Moments](), torch.Generator().manual_seed(0)

    def watch(place: Place, _: nn.Module, __: object, outputs: Tensor) -> None:
        outputs.register_hook(partial(moments[place].add, outputs.detach(), vit.spec.architecture.heads))

    # The last block may have one query per image: too few to show which directions matter.
    for index in range(len(vit.blocks) - 1):
        for kind in get_args(Kind):
            moments[index, kind] = _Moments()
            vit.get_submodule(f"blocks.{index}.attention.{kind}").register_forward_hook(partial(watch, (index, kind)))
    for pixels in batches:
        with torch.enable_grad(), autocast:
            outputs = vit(pixels.requires_grad_()).float()
        seen, direction = outputs.detach(), torch.randn(outputs.shape, generator=noise).to(outputs.device)
        if vit.labels is None:
            direction /= seen.norm(dim=-1, keepdim=True)
        else:
            belief = (seen / PROBE_TEMPERATURE).softmax(-1)
            direction = belief.sqrt() * direction - belief * (belief.sqrt() * direction).sum(-1, keepdim=True)
        outputs.backward(direction)
    return moments


@torch.no_grad()
def _narrow_keys(attention: Attention, spectrum: _Spectrum, width: int) -> dict[str, Tensor]:
    """The mean key moves all of a query's logits alike, so it can go."""
    decode, encode = spectrum.kept(width)
    rescale = (width / decode.shape[1]) ** 0.5  # attention divides by the root of the new width
    queries = _mapped("query", attention.query, rescale * decode.mT, 0)
    return queries | _mapped("key", attention.key, encode, spectrum.mean.float())


@torch.no_grad()
def _narrow_values(attention: Attention, spectrum: _Spectrum, width: int) -> dict[str, Tensor]:
    """Attention's weights sum to one, so the mean value moves into the output's bias."""
    decode, encode = spectrum.kept(width)
    out, mean = attention.out, spectrum.mean.float()
    return _mapped("value", attention.value, encode, mean) | {
        "out.weight": out.weight @ torch.block_diag(*decode),
        "out.bias": out.bias + out.weight @ mean.flatten(),
    }


def _mapped(name: str, layer: nn.Linear, matrices: Tensor, mean: Tensor | int) -> dict[str, Tensor]:
    """The layer, followed in each head by x → matrix @ (x − mean)."""
    weight, bias = (tensor.view(len(matrices), matrices.shape[2], -1) for tensor in (layer.weight, layer.bias))
    return {f"{name}.weight": (matrices @ weight).flatten(0, 1), f"{name}.bias": (matrices @ (bias - mean)).flatten()}
