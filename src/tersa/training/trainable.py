"""What training needs to know of an image model. Each kind that trains has a subclass."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from tersa.models.any_spec import AnySpec
from tersa.models.networks.base import Network
from tersa.models.vit import ViT
from tersa.training.cluster import Cluster, Precision
from tersa.training.inputs import Batch, Fields, Pixels
from tersa.training.recipe import ImageRecipe

BATCH_NORM_BATCHES = 8

Model = TypeVar("Model", ViT, Network)
Sample = Callable[[list[list[int]]], Iterator[Batch]]  # batches of training images, from their indices


class Trainable(Generic[Model]):
    spec: AnySpec
    recipe: ImageRecipe  # with the family's defaults
    freeze: bool
    epochs: int
    most_validations: int  # in a run
    may_not_export: bool  # so that is tried before training
    notes: Sequence[str] = ()

    def model(self, seed: int) -> tuple[Model, set[str]]:
        """Builds the model on the CPU, and names the weights that start afresh."""
        raise NotImplementedError

    def prepare(self, model: Model, pixels: Pixels, seed: int, precision: Precision) -> None:
        """Does what new weights need before the whole model trains."""

    def digest(self) -> str:
        """Hashes the model that training starts from."""
        raise NotImplementedError

    def frozen_part(self, model: Model, pixels: Tensor) -> Fields:
        raise NotImplementedError

    def logits(self, model: Model, batch: Batch) -> Tensor:
        raise NotImplementedError

    def training_logits(
        self, model: Model, batch: Batch, targets: Tensor, cluster: Cluster
    ) -> tuple[Tensor, Tensor, Tensor | float]:
        """The logits, their targets, and a loss of the model's own."""
        return self.logits(model, batch), targets, 0.0

    def rate_multiple(self, model: Model, name: str, fresh: bool) -> float:
        """A weight's learning rate, as a multiple of the recipe's."""
        raise NotImplementedError

    def update_batch_norm(
        self, model: Model, sample: Sample, size: int, cluster: Cluster, precision: Precision
    ) -> None:
        """Measures BatchNorm's statistics anew. Running means lag behind the weights, by enough to ruin an epoch."""
        raise NotImplementedError

    def figures(self, model: Model) -> dict[str, float]:
        """What to log after each epoch."""
        return {}

    def described(self) -> dict[str, Any]:
        """Returns its part of the report."""
        raise NotImplementedError


def measure_batch_norms(
    norms: list[_BatchNorm],
    run: Callable[[Batch], object],
    sample: Sample,
    size: int,
    batch: int,
    cluster: Cluster,
    precision: Precision,
) -> None:
    """Every process reads the same images, so all end with the same statistics."""
    if not norms:
        return
    batch, momenta = min(batch // cluster.size, size), [norm.momentum for norm in norms]
    indices = np.arange(min(size // batch, BATCH_NORM_BATCHES) * batch).reshape(-1, batch).tolist()
    for norm in norms:
        norm.train().momentum = None  # a plain mean
        norm.reset_running_stats()
    for pixels in sample(indices):
        with cluster.autocast(precision):
            run(pixels)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum
