"""A draft in int8, run on its own, so that the search reads the very numbers that the shipped file will."""

from typing import NamedTuple

import numpy as np
import torch

from tersa.deploy.export_cascade import draft_computation
from tersa.deploy.int8 import quantize
from tersa.deploy.session import Runtime
from tersa.jobs.speedup.backends import CALIBRATION_IMAGES, Backend
from tersa.jobs.speedup.sample import Part
from tersa.jobs.speedup.vit_backends import Int8Draft
from tersa.models.cascade import STATISTICS, Draft
from tersa.models.spec import Limits


class Observed(NamedTuple):
    """Each has a row per image."""

    logits: np.ndarray
    doubts: np.ndarray
    statistics: np.ndarray
    features: np.ndarray


def quantized(draft: Draft, backend: Backend, images: Part) -> Int8Draft:
    batches = map(torch.from_numpy, images[:CALIBRATION_IMAGES].batches(4, "Calibrating"))
    return Int8Draft(draft, quantize(draft.trunk, map(draft.resized, batches), backend.target.static_int8))


def same_int8(source: Int8Draft, draft: Draft) -> Int8Draft:
    """For a draft whose trunk is the first blocks of the source's."""
    names = dict(draft.trunk.named_modules())
    return Int8Draft(draft, {name: layer for name, layer in source.int8.items() if name in names})


def compile_draft(draft: Int8Draft, backend: Backend, images: Part) -> Runtime:
    return backend.run(draft_computation(draft.model, draft.int8, images.preprocess.shape))


def observe(draft: Int8Draft, backend: Backend, images: Part) -> Observed:
    rows = images.outputs(compile_draft(draft, backend, images), 8, "Running the draft")
    ends = np.cumsum([draft.model.spec.classes, len(Limits.model_fields), STATISTICS])
    return Observed(*np.split(rows, ends, axis=1))
