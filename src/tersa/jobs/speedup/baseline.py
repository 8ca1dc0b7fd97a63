"""What the images and their answers were like, for `verify` to measure drift against."""

from dataclasses import asdict
from typing import Any

import numpy as np

from tersa.jobs.speedup.images import Part
from tersa.measure.drift import Profile, looks
from tersa.tasks.base import InferenceTask

FEWEST_IMAGES = 30  # means over fewer would show no drift, and might tell of one image


def profiles(images: Part, task: InferenceTask) -> dict[str, Profile]:
    """Summarises what the images look like, and the original's answers for them."""
    seen = np.stack([looks(images.source[number]) for number in images.numbers])
    return {"looks": Profile.of(seen), "answers": Profile.of(task.mix(images.original))}


def baseline(images: Part, task: InferenceTask) -> dict[str, Any] | None:
    """Returns those profiles for the report, if there are images enough."""
    if len(images) < FEWEST_IMAGES:
        return None
    return {name: asdict(profile) for name, profile in profiles(images, task).items()}
