"""Recall of a planted key, by how far back it lies."""

from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from tersa.data.recall import NAMES, VOCABULARY, planted, planted_pairs
from tersa.errors import TersaError
from tersa.kinds.language import Language
from tersa.training.cluster import Cluster
from tersa.training.experiment import Outcome
from tersa.training.recipe import Options, ShapeRecipe
from tersa.training.text import IGNORED, TokenTask

SEQUENCES_PER_EPOCH = 1024  # new ones in each
GROUPS, SEQUENCES_PER_GROUP = 16, 64  # to test on


class Recall(TokenTask):
    metric, split, size = "recall", "test", SEQUENCES_PER_EPOCH
    data_name, plant, shortest = "recall", staticmethod(planted), 2 * NAMES

    def __init__(self, kind: Language, options: Options, cluster: Cluster) -> None:
        recipe = ShapeRecipe.of(options, "a study of recall")
        context = recipe.context or 64
        if not kind.untrained or context < self.shortest:
            raise TersaError(
                f"Recall needs a language model of ours by name, and a context of {self.shortest} or more."
            )
        super().__init__(kind, recipe, VOCABULARY, context, cluster, epochs=10)

    def sequences(self, indices: list[int], epoch: int) -> tuple[np.ndarray, np.ndarray]:
        tokens, answers, distances = self._planted([[0, epoch, index] for index in indices])
        return tokens, np.where((distances > 0) | (answers > 0), answers, IGNORED)

    @torch.no_grad()
    def outcome(self, model: Any) -> Outcome:
        edges = [0, *(self.context // share for share in (8, 4, 2, 1))]
        ranges = {f"{low + 1} to {high} back": (low, high) for low, high in pairwise(edges)}
        scores = []
        for group in range(GROUPS):
            tokens, answers, back = self._planted([[1, group, index] for index in range(SEQUENCES_PER_GROUP)])
            logits = model(torch.from_numpy(tokens).to(self.cluster.device), use_cache=False).logits
            hits = logits.argmax(-1).cpu().numpy() == answers
            scores.append(
                [hits[(low < back) & (back <= high)].mean() for low, high in [(0, self.context), *ranges.values()]]
            )
        overall, *parts = np.array(scores).T
        return Outcome(overall, parts=dict(zip(ranges, parts, strict=True)))

    def held_out_names(self) -> list[str]:
        return [str(self.context)]

    @cached_property
    def sources(self) -> dict[str, Any]:
        return {"model": self.kind.given.hub_name, "data": self.data_name}

    def _planted(self, seeds: list[list[int]]) -> np.ndarray:
        return np.stack([self.plant(self.context, seed) for seed in seeds], 1)


class AssociativeRecall(Recall):
    data_name, plant, shortest = "associative-recall", staticmethod(planted_pairs), 4 * NAMES
