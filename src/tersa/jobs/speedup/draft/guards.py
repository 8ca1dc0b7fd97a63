"""When a draft must not answer, however sure it is: on an unfamiliar image, or near a class that it hardly saw."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tersa.data.degrade import DEGRADATIONS
from tersa.jobs.speedup.draft.compiled import Observed
from tersa.jobs.speedup.draft.ridge import fit_ridge, standardization
from tersa.jobs.speedup.draft.shapes import rebuilt
from tersa.jobs.speedup.sample import Part
from tersa.models.cascade import STATISTICS, Draft
from tersa.models.spec import Limits

GUARD_IMAGES, DEGRADED_IMAGES = 512, 256
DIRECTIONS = 64
STATISTICS_EMPHASIS = 10  # or thousands of features would drown them
FAMILIAR = 0.99  # the share of ordinary images that each of the two guards lets through
UNLIKE_RARE = 0.9  # and that the guard of rare classes does


def with_guards(draft: Draft, observe: Callable[[Part], Observed], training: Part, rare: tuple[int, ...]) -> Draft:
    clean = observe(training[:GUARD_IMAGES])
    features = torch.from_numpy(clean.features)
    centre, scale = standardization(features)
    directions = max(min(DIRECTIONS, min(features.shape) // 4), 1)
    basis = torch.linalg.svd((features - centre) * scale, full_matrices=False).Vh[:directions].T.contiguous()
    weights = {"centre": centre, "scale": scale, "basis": basis} | _detector(clean, observe, training)
    return rebuilt(draft, weights, directions=directions, rare=rare)


def _detector(clean: Observed, observe: Callable[[Part], Observed], training: Part) -> dict[str, Tensor]:
    """A score for each kind of degradation, from copies of the training images that have it."""
    random, kinds = np.random.default_rng(0), np.arange(DEGRADED_IMAGES) % len(DEGRADATIONS)
    pictures = [
        np.asarray(DEGRADATIONS[kind](Image.fromarray(training.pictures[number % len(training)]), random))
        for number, kind in enumerate(kinds)
    ]
    degraded = observe(Part.of(pictures, training.preprocess))
    inputs = np.concatenate([np.concatenate([seen.statistics, seen.features], 1) for seen in (clean, degraded)])
    targets = np.concatenate([np.zeros((len(clean.features), len(DEGRADATIONS))), np.eye(len(DEGRADATIONS))[kinds]])
    ridge = fit_ridge(inputs, targets, torch.where(torch.arange(inputs.shape[1]) < STATISTICS, STATISTICS_EMPHASIS, 1))
    return {"detector.weight": ridge.weight, "detector.bias": ridge.bias}


def guard_limits(draft: Draft, doubts: np.ndarray, original: np.ndarray) -> Limits:
    """From images that the draft did not train on. The limit of the margin is left at zero, which passes all."""
    unfamiliar, degraded = np.quantile(doubts[:, 1:3], FAMILIAR, axis=0).tolist()
    rare = list(draft.spec.rare)
    common = (original[:, rare] < 0).all(1) if draft.spec.multilabel else ~np.isin(original.argmax(-1), rare)
    return Limits(
        unfamiliar=unfamiliar,
        degraded=degraded,
        rare=float(np.quantile(doubts[common if common.any() else ..., 3], UNLIKE_RARE)),
    )


def margin_doubts(doubts: np.ndarray, limits: Limits) -> np.ndarray:
    """Each image's doubt by its margin alone; infinite where a limit stops it."""
    return np.where((doubts <= np.array(limits.values, np.float32)).all(1), doubts[:, 0], np.inf)
