"""Runs the very files that were shipped, and times each call."""

import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tersa.certify.images import ImageSet
from tersa.deploy.opening import open_folder, target_of
from tersa.jobs.verify.shipped import Shipped
from tersa.measure.intervals import mean_estimate, share_estimate
from tersa.models.outputs import as_logits
from tersa.progress import notice
from tersa.resources import trim_heap
from tersa.tasks.base import InferenceTask


@dataclass(frozen=True)
class Served:
    outputs: np.ndarray  # as the budget sees them
    accepted: np.ndarray  # whether a draft accepted each image
    seconds: np.ndarray  # per image, for each call
    device: str

    def figures(self, shipped: Shipped) -> dict[str, Any]:
        spec, before = shipped.manifest.spec, shipped.profiles.get("passed_on")
        share = asdict(share_estimate(~self.accepted)) | {"before": before and before.means[0]}
        return {
            "fallback": share if spec.cascade else None,
            "unfamiliar": share if getattr(spec, "draft_alone", False) else None,
            "batch": shipped.manifest.batch,
            "milliseconds": asdict(mean_estimate(1000 * self.seconds)),
            "slow_milliseconds": float(np.quantile(1000 * self.seconds, 0.99)),
        }


def serve(
    shipped: Shipped, task: InferenceTask, images: ImageSet, device: str, threads: int, notes: list[str]
) -> Served:
    """Runs the shipped files on these images, and times each call."""

    def timed(pixels: np.ndarray) -> np.ndarray:
        start = time.perf_counter()
        outputs, flags = runtime.route(pixels)
        seconds.append((time.perf_counter() - start) / len(pixels))
        accepted.extend(flags)
        return as_logits(outputs, manifest.spec.activation if task.decides else None)

    notice(f"Running {shipped.folder.name}")
    trim_heap()
    manifest, seconds, accepted = shipped.manifest, list[float](), list[bool]()
    if (target := target_of(shipped.folder, manifest)).made_for == "cpu":
        device = "cpu"
    elif device == "cpu":
        notes.append("This model is for a GPU, but ran on the CPU, in float32, which was not certified.")
    runtime = open_folder(shipped.folder, manifest, threads, device=device)
    for _ in range(2):  # a runtime plans and allocates its memory on its first calls
        runtime(images.batch(manifest.batch))
    decoded = images.decoded(getattr(manifest.spec.preprocess, target.decoding().field))
    outputs = images.checked(decoded.outputs(timed, manifest.batch, "Running the model"), "The shipped model's")
    return Served(outputs, np.array(accepted), np.array(seconds), device)
