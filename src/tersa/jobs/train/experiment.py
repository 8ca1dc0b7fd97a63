"""What `train` and a study need of a run, whatever it learns."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tersa.errors import TersaError
from tersa.jobs.train.checkpoint import Checkpoint
from tersa.jobs.train.cluster import Cluster, Precision
from tersa.jobs.train.loop import Progress
from tersa.jobs.train.recipe import Recipe


@dataclass(frozen=True)
class Outcome:
    """A model's score on the held-out data."""

    values: np.ndarray  # per item or group of items; their mean is the score, or a perplexity's logarithm
    others: dict[str, float | None] = field(default_factory=dict)
    parts: dict[str, np.ndarray] = field(default_factory=dict)  # the same, for each range of distance or the like


class Experiment:
    """One recipe on one data set, for any seed."""

    metric: str  # a key of `report.tables.METRICS`
    split: str  # that it is scored on

    def __init__(self, recipe: Recipe, cluster: Cluster) -> None:
        self.recipe, self.cluster = recipe, cluster
        if recipe.batch % cluster.size:
            raise TersaError(
                f"The batch, {recipe.batch}, is shared by {cluster.size} processes. Choose a multiple of that."
            )
        self.precision: Precision = recipe.precision or cluster.best_precision()

    def fit(self, seed: int, checkpoint: Checkpoint | None, select: bool = True) -> tuple[Any, Progress]:
        raise NotImplementedError

    def outcome(self, model: Any) -> Outcome:
        raise NotImplementedError

    def held_out_names(self) -> list[str]:
        """Equal for two experiments whose outcomes can be paired."""
        raise NotImplementedError

    def sources(self) -> dict[str, Any]:
        """What decides a run beside the options and the seed: digests of the model and the data."""
        raise NotImplementedError

    def identity(self, seed: int, ignored: Container[str] = ()) -> dict[str, Any]:
        """All that decides a run. Defaults are left out, so that a later release's new options change nothing."""
        options = self.recipe.model_dump(exclude_defaults=True)
        return {name: value for name, value in options.items() if name not in ignored} | {"seed": seed} | self.sources()
