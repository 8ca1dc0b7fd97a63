"""A trained classifier whose answers a student learns too."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tersa.data.classes import ClassNames
from tersa.deploy.folder import is_saved, read_manifest
from tersa.errors import TersaError
from tersa.jobs.runners import torch_runner
from tersa.jobs.sources import public_name
from tersa.jobs.train.cluster import Cluster
from tersa.models.preprocess import Preprocess

SHARE = 0.5  # of the target; the label is the rest


class Teacher:
    def __init__(self, name: str, classes: Sequence[str], cluster: Cluster) -> None:
        self.runner = torch_runner(name, 1, str(cluster.device), cluster.threads)
        self.identity = read_manifest(Path(name)).sha256 if is_saved(Path(name)) else public_name(name)
        spec = self.runner.spec
        known = ClassNames(() if spec.detects else spec.labels or ())
        if unknown := [label for label in classes if known.index(label) is None]:
            raise TersaError(
                f"The teacher {name} does not classify {unknown[0]!r}. Train it on this data first, with "
                f"`tersa train {name} DATA -o teacher`, and pass that folder."
            )
        self.outputs = np.array([known.index(label) for label in classes])

    def targets(self, pixels: Tensor, preprocess: Preprocess, labels: Tensor) -> Tensor:
        """It sees the student's own view, at its own size. `labels` and the result are (B, classes) probabilities."""
        own = self.runner.spec.preprocess
        mean, std, own_mean, own_std = (
            pixels.new_tensor(values)[:, None, None] for values in (preprocess.mean, preprocess.std, own.mean, own.std)
        )
        pixels = F.interpolate((pixels * std + mean - own_mean) / own_std, own.crop, mode="bilinear", antialias=True)
        logits = torch.from_numpy(self.runner.run(pixels.contiguous().cpu().numpy())[:, self.outputs])
        return torch.lerp(labels, logits.to(labels).softmax(-1), SHARE)
