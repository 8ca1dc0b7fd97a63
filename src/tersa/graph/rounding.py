"""Rounds weights to int8, so that each one makes up for the errors of those before it."""

import numpy as np
import torch
from torch import Tensor

# A CPU without VNNI adds the products of two neighbouring weights in 16 bits, and 255 × 128 is the most that fits.
PAIR_LIMIT, WEIGHT_LIMIT = 128, 127
SEVEN_BITS = 63  # which is safe whichever two a runtime takes
BLOCK = 1152  # inputs whose correlations are kept together, which bounds the time and the memory
LAZY_COLUMNS = 64  # are rounded before their errors are passed on in one product
DAMPING = 0.05


def block_moments(rows: Tensor) -> list[Tensor]:
    """The second moments of (samples, in) inputs, within each block."""
    return [part.T @ part for part in rows.split(BLOCK, 1)]


def weight_scales(weight: Tensor, paired: bool) -> Tensor:
    """The step of each row of (out, in) weights."""
    largest = weight.abs().amax(1)
    if not paired:
        return (largest / SEVEN_BITS).clamp_min(1e-12)
    pairs = weight[:, : weight.shape[1] // 2 * 2].unflatten(1, (-1, 2)).sum(2)
    return (torch.cat([pairs.abs(), largest[:, None]], 1).amax(1) / WEIGHT_LIMIT).clamp_min(1e-12)


def rounded(exact: Tensor, moments: list[Tensor], paired: bool) -> Tensor:
    """Rounds (out, in) weights that are given in steps."""
    blocks = zip(exact.split(BLOCK, 1), moments, strict=True)
    return torch.cat([compensated(block, moment, paired) for block, moment in blocks], 1)


def compensated(exact: Tensor, moments: Tensor, paired: bool) -> Tensor:
    """Rounds (out, in) weights so that the layer's output moves little, by LDLQ (arXiv 2307.13304)."""
    damped = moments / moments.diag().mean().clamp_min(1e-30) + DAMPING * torch.eye(len(moments))
    upper = torch.linalg.cholesky(damped.double().flip(0, 1)).flip(0, 1)
    feedback = (upper / upper.diag()).T.float().contiguous()
    columns = exact.T.contiguous()
    levels, errors = torch.empty_like(columns), torch.empty_like(columns)
    limit = WEIGHT_LIMIT if paired else SEVEN_BITS
    for start in range(0, len(columns), LAZY_COLUMNS):
        some = slice(start, start + LAZY_COLUMNS)
        wanted = torch.addmm(columns[some], feedback[some, :start], errors[:start])
        for index, column in enumerate(wanted, start):
            column.addmv_(errors[start:index].T, feedback[index, start:index])
            level = torch.round(column, out=levels[index]).clamp_(-limit, limit)
            if paired and index % 2:
                level.clamp_(-PAIR_LIMIT - levels[index - 1], PAIR_LIMIT - levels[index - 1])
            torch.sub(columns[index], level, out=errors[index])
    return levels.T.contiguous()


def as_int8(levels: Tensor) -> np.ndarray:
    """Whole numbers, as an array."""
    return levels.to(torch.int8).contiguous().numpy()
