"""Untrained drafts of many shapes, each timed and scored, for the search to choose among."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from tersa.jobs.speedup.draft.compiled import Observed, compile_draft, observe, quantized, same_int8
from tersa.jobs.speedup.draft.prune import pruned
from tersa.jobs.speedup.draft.ridge import fit_ridge
from tersa.jobs.speedup.draft.shapes import first_blocks, rebuilt, scaled_grid, with_new_head, with_own_head
from tersa.jobs.speedup.sample import Part
from tersa.jobs.speedup.schedules import Schedule, feasible
from tersa.jobs.speedup.search import FASTER
from tersa.jobs.speedup.token_search import TokenSearch
from tersa.jobs.speedup.vit_backends import Int8Draft
from tersa.jobs.tasks.base import DecisionBudget
from tersa.jobs.train.cluster import Cluster
from tersa.models.cascade import Draft
from tersa.nn.reducers import REDUCERS
from tersa.progress import showing_progress, track

Cuts = dict[float, float]  # from this share of the depth on, this share of the draft's tokens is left

# Each is a side, as a share of the original's, and its cuts.
NEW_HEAD_TRUNKS: list[tuple[float, Cuts]] = [(0.5, {}), (0.57, {}), (0.71, {0.33: 0.5})]
NEW_HEAD_DEPTHS = 0.25, 0.33, 0.42, 0.5, 0.67
OWN_HEAD_TRUNKS: list[tuple[float, Cuts]] = [
    (1.0, {0.25: 0.65, 0.42: 0.37, 0.58: 0.2, 0.75: 0.1}),
    (0.86, {0.33: 0.6, 0.5: 0.33, 0.75: 0.14}),
    (0.71, {0.33: 0.7, 0.5: 0.44, 0.75: 0.2}),
    (0.57, {0.5: 0.6, 0.75: 0.3}),
]
KEPT_CHANNELS = 0.25  # of a pruned MLP
RIDGE_IMAGES, FIRST_HEAD_IMAGES, PRUNING_IMAGES, OWN_HEAD_IMAGES = 768, 384, 96, 256
PROBE_CALIBRATION = 8  # images, for int8


@dataclass(frozen=True)
class Probe:
    draft: Draft
    time: float  # as a multiple of the baseline's
    logits: np.ndarray  # on the first training images, by a head that was not fitted to the image in question


@dataclass(frozen=True)
class Prober:
    search: TokenSearch
    budget: DecisionBudget
    images: Part
    original: np.ndarray
    reducer: str
    cluster: Cluster

    def quantized(self, draft: Draft, images: int = PROBE_CALIBRATION) -> Int8Draft:
        """With no layer in int8, where that is no faster."""
        search = self.search
        if search.rounded and search.rounded.time > FASTER * search.frontier[0].time:
            return Int8Draft(draft, {})
        return quantized(draft, search.backend, self.images[:images])

    def observe(self, draft: Int8Draft, images: Part) -> Observed:
        return observe(draft, self.search.backend, images)

    def new_heads(self, prune: bool) -> Iterator[Probe]:
        """One pass through the deepest trunk gives the features of every depth."""
        vit, images = self.search.backend.vit, self.images[:RIDGE_IMAGES]
        arch = vit.spec.architecture
        depths = sorted({max(round(share * arch.depth), 1) for share in NEW_HEAD_DEPTHS})
        for scale, cuts in track(NEW_HEAD_TRUNKS if prune else NEW_HEAD_TRUNKS[:1], "Trying drafts with a new head"):
            with showing_progress(False):
                whole = with_new_head(vit, scale, self.reducer, self.schedule(scale, cuts)[: depths[-1] - 1])
                deepest = self.quantized(self.pruned(whole) if prune else whole)
                probes = self.by_depth(deepest, self.observe(deepest, images).features, depths)
            yield from probes

    def pruned(self, whole: Draft) -> Draft:
        """A first head, from fewer images, says which channels matter."""
        if whole.spec.trunk.architecture.mlp_norm:  # which any cut of channels would change
            return whole
        images, cluster = self.images[:FIRST_HEAD_IMAGES], self.cluster
        features = self.observe(self.quantized(whole), images).features
        width = max(round(KEPT_CHANNELS * whole.spec.trunk.architecture.mlp_width), 1)
        batches = map(torch.from_numpy, images[:PRUNING_IMAGES].batches(8, ""))
        return pruned(self.fitted(whole, features)[0], width, batches, cluster.autocast(cluster.best_precision()))

    def own_heads(self) -> Iterator[Probe]:
        images = self.images[:OWN_HEAD_IMAGES]
        for scale, cuts in track(OWN_HEAD_TRUNKS, "Trying drafts with the model's own head"):
            with showing_progress(False):
                draft = with_own_head(self.search.backend.vit, scale, self.reducer, self.schedule(scale, cuts))
                int8 = self.quantized(draft)
                probe = Probe(draft, self.time(int8), self.observe(int8, images).logits)
            yield probe

    def by_depth(self, deepest: Int8Draft, features: np.ndarray, depths: list[int]) -> list[Probe]:
        by_block, probes = features.reshape(len(features), len(deepest.model.spec.taps), -1), []
        for depth in depths:
            draft = first_blocks(deepest.model, depth)
            draft, logits = self.fitted(draft, by_block[:, draft.spec.taps].reshape(len(features), -1))
            probes.append(Probe(draft, self.time(same_int8(deepest, draft)), logits))
        return probes

    def fitted(self, draft: Draft, features: np.ndarray) -> tuple[Draft, np.ndarray]:
        ridge = fit_ridge(features, self.original[: len(features)])
        return rebuilt(draft, {"head.weight": ridge.weight, "head.bias": ridge.bias}), ridge.left_out

    def time(self, draft: Int8Draft) -> float:
        return self.search.time(compile_draft(draft, self.search.backend, self.images), rounds=4)

    def schedule(self, scale: float, cuts: Cuts) -> Schedule:
        arch = self.search.backend.vit.spec.architecture
        patches = int(np.prod(scaled_grid(arch, scale)))
        left = [
            min([1.0, *(share for start, share in cuts.items() if block >= round(start * arch.depth))])
            for block in range(1, arch.depth)
        ]
        return feasible(patches, [share * patches for share in left], REDUCERS[self.reducer].fewest)
