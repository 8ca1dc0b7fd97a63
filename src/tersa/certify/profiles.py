"""What the images and their answers were like, for `verify` to measure drift against."""

from dataclasses import asdict
from typing import Any

import numpy as np

from tersa.certify.images import ImageSet
from tersa.certify.task import Task
from tersa.measure.drift import Profile, looks

FEWEST_IMAGES = 30  # means over fewer would show no drift, and might tell of one image


def profiles(images: ImageSet, task: Task) -> dict[str, Profile]:
    """Summarises what the images look like, and the original's answers for them."""
    seen = np.stack([looks(images.picture(row)) for row in range(len(images))])
    return {"looks": Profile.of(seen), "answers": Profile.of(task.mix(images.original))}


def baseline(images: ImageSet, task: Task) -> dict[str, Any] | None:
    """Returns those profiles for the report, if there are images enough."""
    if len(images) < FEWEST_IMAGES:
        return None
    return {name: asdict(profile) for name, profile in profiles(images, task).items()}
