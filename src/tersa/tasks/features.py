"""A vector per patch, for a later head to read. The budget is on each one's direction."""

from dataclasses import dataclass

import numpy as np

from tersa.certify.bounds import Condition
from tersa.certify.budget import EXACT, Quality, Tolerance
from tersa.data.listing import Listing
from tersa.deploy.runner import Runner
from tersa.errors import TersaError
from tersa.measure import fidelity
from tersa.measure.intervals import mean_estimate
from tersa.models.any_spec import AnySpec
from tersa.models.picture import Picture
from tersa.tasks.base import InferenceTask, Row, RowOptions
from tersa.tasks.maps import as_vectors, layout_of, sampled
from tersa.tasks.neighbours import evaluate_neighbours

FAR = 0.8  # a patch below this cosine counts as changed


class Features(InferenceTask):
    name = reported = "features"
    meaning = "The outputs are one vector per patch"
    has_names = False
    tolerances = ({"min_cosine": 0.97},)

    def __init__(self, spec: AnySpec, basis: str | None) -> None:
        super().__init__(spec, basis)
        if len(spec.output_shape) == 1:
            raise TersaError(
                "This model gives one vector per image, so --task features does not apply. Pass the original model, "
                "or a module that returns its tokens."
            )
        self.layout = layout_of(spec.output_shape)
        self.prefix = getattr(getattr(spec, "architecture", None), "prefix", 0)  # unknown in a traced model
        if self.patches(np.empty(spec.output_shape)).shape[1] == 1:
            raise TersaError(
                "The cosine of one number is only its sign, so that budget could hardly fail. Pass --task regression."
            )

    def patches(self, output: np.ndarray) -> np.ndarray:
        return as_vectors(output, self.layout)[self.prefix :]

    def scored(self, pixels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return np.stack([sampled(image, self.patches(output)) for image, output in zip(pixels, outputs, strict=True)])

    def rows(self, output: np.ndarray, options: RowOptions, picture: Picture) -> list[Row]:
        return [{"label": None, "score": None, "features": output}]

    def change(self, before: np.ndarray, after: np.ndarray) -> Row:
        return {"cosine": float(fidelity.cosine(before, after).mean())}

    def panels(self, output: np.ndarray) -> dict[str, np.ndarray]:
        """Patches that the model finds alike get a like colour."""
        patches, (height, width) = self.patches(output), self.spec.preprocess.crop
        if output.ndim == 3:
            rows, columns = output.shape[1:] if self.layout == "channels_first" else output.shape[:2]
        else:
            rows = max(int((len(patches) * height / width) ** 0.5), 1)
            columns = len(patches) // rows
        patches = patches[len(patches) - rows * columns :]
        centred = patches - patches.mean(0)
        colours = centred @ np.linalg.svd(centred, full_matrices=False).Vh[:3].T
        colours = 255 * (colours - colours.min(0)) / np.maximum(np.ptp(colours, axis=0), 1e-12)
        return {"The features' three main directions": colours.astype(np.uint8).reshape(rows, columns, -1)}

    def evaluate(self, runner: Runner, listing: Listing) -> Row:
        return evaluate_neighbours(runner, listing, lambda output: self.patches(output).mean(0))

    def budget(self, tolerance: Tolerance, outputs: np.ndarray, notes: list[str]) -> "PatchBudget":
        if self.layout != "tokens":
            notes.append("The budget is on the cosine. If the channels are the logits of classes, pass --task segment.")
        return PatchBudget(tolerance["min_cosine"])


@dataclass(frozen=True)
class PatchBudget:
    """Arrays are (images, patches, channels)."""

    min_cosine: float

    def distortion(self, original: np.ndarray, new: np.ndarray) -> float:
        return float(1 - _cosines(original, new).mean())

    def spent(self, original: np.ndarray, new: np.ndarray) -> float:
        return self.distortion(original, new) / max(1 - self.min_cosine, EXACT)

    def conditions(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> list[Condition]:
        losses = 1 - _cosines(original, new).mean(1)
        return [Condition("patch_cosine", losses, 1 - self.min_cosine, worst=1, complement=True)]

    def quality(self, original: np.ndarray, new: np.ndarray, labels: np.ndarray) -> Quality:
        cosines = _cosines(original, new)
        return {
            "patch_cosine": mean_estimate(cosines.mean(1)),
            "far_patches": mean_estimate((cosines < FAR).mean(1)),
            "same_channel": mean_estimate((original.argmax(-1) == new.argmax(-1)).mean(1)),
        }

    def can_fail(self, original: np.ndarray) -> bool:
        return self.min_cosine > 0

    def changed(self, original: np.ndarray, new: np.ndarray) -> list[int]:
        cosines = _cosines(original, new)
        return [int(index) for index in np.argsort(cosines.mean(1)) if cosines[index].min() < FAR]


def _cosines(original: np.ndarray, new: np.ndarray) -> np.ndarray:
    """An image at a time, as all of them in double precision would take gigabytes."""
    return np.stack(list(map(fidelity.cosine, original, new)))
