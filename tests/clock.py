"""A clock for the search that counts operations, so that no test depends on the machine's speed or load."""

import zlib
from dataclasses import dataclass

import numpy as np

from tersa.measure.timer import Sweep, Timings

INT8 = 0.4  # of float32's time


def gmacs(spec):
    """Of the blocks alone, by formula, as counting takes a tenth of a second for each candidate."""
    arch = spec.architecture
    tokens = arch.prefix + np.array([entering for entering, _ in spec.reduction.steps(arch)])
    return (tokens * arch.width * (4 * arch.width + 2 * arch.mlp_width + 2 * tokens)).sum() / 1e9


def vit_seconds(backend, plan):
    """Of the full model, and of the draft."""
    full = gmacs(backend.vit.spec.model_copy(update={"reduction": plan.reduction}))
    return full * (INT8 if plan.precision != "fp32" else 1), plan.draft and INT8 * gmacs(plan.draft.model.spec.trunk)


def work(model, int8):
    return model.traced.gmacs - (1 - INT8) * sum(model.traced.macs(model.layers[n].node) for n in int8) / 1e9


def traced_seconds(backend, plan):
    return work(backend.model, plan.layers), plan.draft and work(plan.draft.model, plan.draft.int8)


def true_seconds(call):
    run, batches = (call.run, call.batches) if isinstance(call, Sweep) else (call.func, call.args)
    if (model := getattr(run, "model", None)) is None:  # the original
        return 1.0
    full, draft = model.seconds
    return draft + (1 - model.session.route(np.concatenate(batches))[1].mean()) * full if draft else full


@dataclass
class NoisyClock:
    """Like a shared machine: its speed drifts by up to 2x, each sample is a little off, and a few are far off."""

    seed: int = 0
    noise: float = 0.02
    spikes: float = 0.05

    def time_interleaved(self, runs, rounds=20, time_limit=None):
        true = np.array([true_seconds(call) for call in runs.values()])
        # Seeded by what is timed, so that the order of the tests changes nothing.
        random = np.random.default_rng([self.seed, zlib.crc32(true.astype(np.float32).tobytes())])
        moments = random.uniform(0, 1000) + np.arange(rounds * len(true)).reshape(rounds, -1)
        drift = 1.5 + 0.5 * np.sin(moments / 50)
        errors = random.lognormal(0, self.noise, drift.shape) * (1 + (random.random(drift.shape) < self.spikes))
        return Timings(dict(zip(runs, (true * drift * errors).T, strict=True)))
