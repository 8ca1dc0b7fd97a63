"""A clock for the search that counts operations, so that no test depends on the machine's speed or load."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch

from tersa.graph.nodes import LAYER, is_constant, macs
from tersa.measure.timer import Timings
from tersa.models.draft import Draft, gaps
from tersa.models.networks.base import Network
from tersa.models.vit import ViT

TIMES = {"fp32": 1, "int8": 0.4, "fp16": 0.2, "fp8": 0.15}
DRAFT = 2e-5  # the tests' drafts are hardly smaller than their models, so all count as this small


def gmacs(spec):
    """Of the blocks alone, by formula, as counting takes a tenth of a second for each candidate."""
    if not (arch := getattr(spec, "architecture", None)):
        return DRAFT
    tokens = arch.prefix + np.array([entering for entering, _ in spec.reduction.steps(arch)])
    return (tokens * arch.width * (4 * arch.width + 2 * arch.mlp_width + 2 * tokens)).sum() / 1e9


def stage_seconds(clock, stage):
    share = TIMES[stage.precision]
    if isinstance(draft := getattr(stage.module, "draft", stage.module), Draft):
        return DRAFT * (clock.int8_network if stage.precision == "int8" and isinstance(draft.trunk, Network) else share)
    if isinstance(stage.module, ViT | Network):
        return share * (gmacs(stage.module.spec) if isinstance(stage.module, ViT) else stage.gmacs)
    in_float = {node.outputs[0].name for node in stage.graph if LAYER in node.meta and is_constant(node.inputs[1])}
    in_int8 = [node for node in stage.root.graph if LAYER in node.meta and node.outputs[0].name not in in_float]
    return stage.gmacs - (1 - TIMES["int8"]) * sum(map(macs, in_int8)) / 1e9 + 1e-9


def design_seconds(clock, design, runtime, pixels):
    """A close call is known by the gap in the final answer."""
    seconds, drafts = [stage_seconds(clock, stage) for stage in design.stages], len(design.drafts)
    if not design.cascade:
        return len(pixels) * seconds[0]
    logits, drafted = runtime.route(pixels)
    multilabel = design.spec.task == "multilabel"
    close = gaps(torch.from_numpy(logits), multilabel).numpy() < design.close_call if design.close_call else False
    return clock.routing * (sum(seconds[:drafts]) + ~drafted * (seconds[drafts] + close * seconds[-1])).sum()


def true_seconds(call):
    return np.mean([getattr(call.run, "seconds", len)(pixels) for pixels in call.batches])  # the original takes 1 s


@dataclass
class NoisyClock:
    """Like a shared machine: its speed drifts by up to 2x, each sample is a little off, and a few are far off."""

    seed: int = 0
    noise: float = 0.02
    spikes: float = 0.05
    routing: float = 1.0  # how much slower a cascade is than the sum of its stages
    int8_network: float = 1.2  # of a CNN draft's time in float32, as on a CPU without VNNI

    def time_interleaved(self, runs, rounds=20, time_limit=None):
        true = np.array([true_seconds(call) for call in runs.values()])
        # Seeded by what is timed, so that the order of the tests changes nothing.
        random = np.random.default_rng([self.seed, zlib.crc32(true.astype(np.float32).tobytes())])
        moments = random.uniform(0, 1000) + np.arange(rounds * len(true)).reshape(rounds, -1)
        drift = 1.5 + 0.5 * np.sin(moments / 50)
        errors = random.lognormal(0, self.noise, drift.shape) * (1 + (random.random(drift.shape) < self.spikes))
        return Timings(dict(zip(runs, (true * drift * errors).T, strict=True)))
