"""A clock for the search that counts operations, so that no test depends on the machine's speed or load."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch

from tersa.jobs.speedup.backends.traced import TracedBackend
from tersa.measure.timer import Sweep, Timings
from tersa.models.draft import gaps

INT8 = 0.4  # of float32's time
DRAFT = 2e-5  # the tests' drafts are hardly smaller than their models, so all count as this small


def gmacs(spec):
    """Of the blocks alone, by formula, as counting takes a tenth of a second for each candidate."""
    arch = spec.architecture
    tokens = arch.prefix + np.array([entering for entering, _ in spec.reduction.steps(arch)])
    return (tokens * arch.width * (4 * arch.width + 2 * arch.mlp_width + 2 * tokens)).sum() / 1e9


def plan_seconds(backend, plan):
    if isinstance(backend, TracedBackend):
        traced = backend.traces[plan.size]
        return traced.gmacs - (1 - INT8) * sum(traced.macs(backend.layers[n].node) for n in plan.layers) / 1e9
    full = gmacs(backend.planned(plan).spec)
    return full * (INT8 if plan.precision != "fp32" else 1)


def design_seconds(backend, design, model, pixels):
    """A close call is known by the gap in the final answer."""
    full = plan_seconds(backend, design.plan)
    if not design.cascade:
        return len(pixels) * (DRAFT if design.alone else full)
    logits, drafted = model.route(pixels)
    close = gaps(torch.from_numpy(logits), model.spec.task == "multilabel").numpy() < (design.close_call or 0)
    rest = ~drafted * (full + close * plan_seconds(backend, backend.exact))
    return (DRAFT * len(design.drafts) + rest).sum()


def true_seconds(call):
    run, batches = (call.run, call.batches) if isinstance(call, Sweep) else (call.func, call.args)
    return np.mean([getattr(run, "seconds", len)(pixels) for pixels in batches])  # the original takes a second


@dataclass
class NoisyClock:
    """Like a shared machine: its speed drifts by up to 2x, each sample is a little off, and a few are far off."""

    seed: int = 0
    noise: float = 0.02
    spikes: float = 0.05
    routing: float = 1.0  # how much slower a cascade is than the sum of its stages

    def time_interleaved(self, runs, rounds=20, time_limit=None):
        true = np.array([true_seconds(call) for call in runs.values()])
        # Seeded by what is timed, so that the order of the tests changes nothing.
        random = np.random.default_rng([self.seed, zlib.crc32(true.astype(np.float32).tobytes())])
        moments = random.uniform(0, 1000) + np.arange(rounds * len(true)).reshape(rounds, -1)
        drift = 1.5 + 0.5 * np.sin(moments / 50)
        errors = random.lognormal(0, self.noise, drift.shape) * (1 + (random.random(drift.shape) < self.spikes))
        return Timings(dict(zip(runs, (true * drift * errors).T, strict=True)))
