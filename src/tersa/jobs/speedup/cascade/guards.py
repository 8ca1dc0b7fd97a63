"""When a draft must not answer, however sure it is: on an unfamiliar image, or a degraded one."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tersa.certify.images import ImageSet
from tersa.data.degrade import DEGRADATIONS
from tersa.measure.ridge import fit_ridge, standardization
from tersa.models.draft import STATISTICS, UNCERTAINTIES, Observed
from tersa.models.spec import Limits

GUARD_IMAGES, DEGRADED_IMAGES, DIRECTIONS = 320, 256, 64
LIMIT_IMAGES = 400  # of the training set, beside those held back, which are too few to show so high a quantile
STATISTICS_EMPHASIS = 10  # or thousands of features would drown them
FAMILIAR = 0.995  # the share of ordinary images that each guard lets through
TAIL = 0.25  # of the scores, which are taken to fall off exponentially


def fit_guards(observe: Callable[[ImageSet], Observed], images: ImageSet) -> dict[str, Tensor]:
    """The weights of a draft's guards, by name."""
    clean = observe(images[:GUARD_IMAGES])
    features = torch.from_numpy(clean.features)
    centre, scale = standardization(features)
    directions = max(min(DIRECTIONS, min(features.shape) // 4), 1)
    basis = torch.linalg.svd((features - centre) * scale, full_matrices=False).Vh[:directions].T.contiguous()
    return {"centre": centre, "scale": scale, "basis": basis} | _detector(clean, observe, images)


def _detector(clean: Observed, observe: Callable[[ImageSet], Observed], images: ImageSet) -> dict[str, Tensor]:
    """A score for each kind of degradation, from copies of the images that have it."""
    random, numbers = np.random.default_rng(0), np.arange(DEGRADED_IMAGES)
    kinds = (numbers + numbers // len(images)) % len(DEGRADATIONS)
    pictures = [
        np.asarray(DEGRADATIONS[kind](Image.fromarray(picture), random))
        for picture, kind in zip(images[numbers % len(images)].pictures, kinds, strict=True)
    ]
    degraded = observe(ImageSet.of(pictures, images.preprocess))
    inputs = np.concatenate([np.concatenate([seen.statistics, seen.features], 1) for seen in (clean, degraded)])
    targets = np.concatenate([np.zeros((len(clean.features), len(DEGRADATIONS))), np.eye(len(DEGRADATIONS))[kinds]])
    emphasis = torch.where(torch.arange(inputs.shape[1]) < STATISTICS, STATISTICS_EMPHASIS, 1)
    weight, bias = fit_ridge(inputs, targets, emphasis)
    return {"detector.weight": weight, "detector.bias": bias}


def guard_limits(uncertainties: np.ndarray) -> Limits:
    """Sets the guards' limits, from images that they were not fitted to. The margin's limit of zero passes all."""
    unfamiliar, degraded = (float(np.float32(_limit(scores))) for scores in uncertainties[:, 1:].T)
    return Limits(unfamiliar=unfamiliar, degraded=degraded)


def _limit(scores: np.ndarray) -> float:
    """New images pass it as often as FAMILIAR says. Beyond too few scores, their tail is extrapolated."""
    if (len(scores) + 1) * (1 - FAMILIAR) >= 1:
        return float(np.quantile(scores, FAMILIAR, method="weibull"))
    start = np.quantile(scores, 1 - TAIL)
    excesses = scores[scores >= start] - start
    # The predictive quantile, which allows for the error in their mean.
    return float(start + excesses.sum() * ((TAIL / (1 - FAMILIAR)) ** (1 / len(excesses)) - 1))


def guarded_margins(uncertainties: np.ndarray, limits: Limits) -> np.ndarray:
    """Returns each image's margin, or minus infinity where a guard stops it."""
    passes = (uncertainties[:, 1:] <= np.array(limits.values[1:UNCERTAINTIES], np.float32)).all(1)
    return np.where(passes, -uncertainties[:, 0], -np.inf)
