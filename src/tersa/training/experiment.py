"""What `train` and a study need of a run, whatever it learns."""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tersa.deploy.folder import CONFIG, WEIGHTS
from tersa.errors import TersaError
from tersa.options import public_name
from tersa.training.checkpoint import Checkpoint
from tersa.training.cluster import Cluster, Precision
from tersa.training.loop import Loop, Plan, Progress, Task
from tersa.training.recipe import NAME_A_MODEL, Recipe

Finished = tuple[dict[str, Any], Any, Any]  # a task's part of the report, the model to return, and what to save


@dataclass(frozen=True)
class Outcome:
    """A model's score on the held-out data."""

    values: np.ndarray  # per item or group of items; their mean is the score, or a perplexity's logarithm
    others: dict[str, float | None] = field(default_factory=dict)
    parts: dict[str, np.ndarray] = field(default_factory=dict)  # the same, for each range of distance or the like


class Experiment(Task):
    """A task with a recipe and a data set, to run with any seed. What the seeds share is computed once."""

    metric: str  # a key of `report.tables.METRICS`
    split: str  # that it is scored on
    most_validations = 10  # in a run
    saves: tuple[str, ...] = WEIGHTS, CONFIG  # the model's main files

    def __init__(self, recipe: Recipe, cluster: Cluster) -> None:
        if recipe.batch % cluster.size:
            raise TersaError(
                f"The batch, {recipe.batch}, is shared by {cluster.size} processes. Choose a multiple of that."
            )
        self.recipe, self.cluster, self.epochs, self.notes = recipe, cluster, recipe.epochs or 1, list[str]()
        self.precision: Precision = recipe.precision or cluster.best_precision()

    def model(self, seed: int) -> Any:
        """Builds the model that training starts with."""
        raise NotImplementedError

    def prepare(self, model: Any, seed: int) -> None:
        """Changes the model's trained weights before the first step. A checkpoint holds what this gave."""

    def fit(self, seed: int, checkpoint: Checkpoint | None, select: bool = True) -> tuple[Any, Progress]:
        every = math.ceil(self.epochs / self.most_validations)
        plan = Plan(self.epochs, self.recipe.batch, self.precision, seed, select, every)
        with self.cluster.own_generators():
            model = self.model(seed).to(self.cluster.device)
            if not (checkpoint and checkpoint.exists()):
                self.prepare(model, seed)
            return model, Loop(self, model, plan, self.cluster, checkpoint).run()

    @cached_property
    def sources(self) -> dict[str, Any]:
        """What decides a run beside the options and the seed: digests of the model and the data."""
        raise NotImplementedError

    def identity(self, seed: int, ignored: Container[str] = ()) -> dict[str, Any]:
        """All that decides a run. Defaults are left out, so that a later release's new options change nothing."""
        options = self.recipe.model_dump(mode="json", exclude_defaults=True)
        return {name: value for name, value in options.items() if name not in ignored} | {"seed": seed} | self.sources

    def outcome(self, model: Any) -> Outcome:
        raise NotImplementedError

    def held_out_names(self) -> list[str]:
        """Names the held-out items. Two experiments with the same names can be paired."""
        raise NotImplementedError

    def check(self) -> None:
        """A model that cannot be saved should fail now, not after training."""

    def reported_options(self) -> dict[str, Any]:
        options = self.recipe.model_dump(mode="json") | {"precision": self.precision}
        return options | {name: public_name(options[name]) for name in NAME_A_MODEL if options.get(name)}
