"""Run as a program, prints the most bytes that a fresh process holds while it loads a model and runs it."""

import subprocess
import sys

import numpy as np

from tersa.deploy.runner import Runner
from tersa.kinds import resolve
from tersa.resources import peak_memory


def noise(runner: Runner) -> np.ndarray:
    """One batch of input. A draft passes it on, and no other model's time or memory depends on what it shows."""
    return np.random.default_rng(0).standard_normal((runner.batch, *runner.spec.preprocess.shape), np.float32)


def resident_mb(model: str, batch: int, device: str, threads: int) -> float | None:
    """Measures a model's peak memory in a second process. It returns None if that fails."""
    command = [sys.executable, "-P", "-m", "tersa.kinds.footprint", model, str(batch), device, str(threads)]
    done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else int(done.stdout) / 1e6


if __name__ == "__main__":
    model, batch, device, threads = sys.argv[1:]
    with resolve(model, for_inference=True, only_timed=True).running(int(batch), device, int(threads)) as opened:
        opened.run(noise(opened))
        print(peak_memory())
