"""One call on all threads, or a call on each: whichever gets through more images on this machine."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tersa.deploy.runner import Runner
from tersa.measure.timer import time_interleaved
from tersa.progress import notice, showing_progress

FEWEST_BATCHES, BATCHES_PER_THREAD = 256, 32  # in a job that repays the trial


def fastest_layout(runner: Runner, threads: int, pictures: int) -> Runner:
    """Times one call on all threads against a call on each, if the job is long, and returns the faster."""
    if (
        threads == 1
        or not runner.with_workers
        or pictures < runner.batch * max(FEWEST_BATCHES, BATCHES_PER_THREAD * threads)
    ):
        return runner
    narrow = runner.with_workers(threads)
    pixels = np.random.default_rng(0).standard_normal((runner.batch, *runner.spec.preprocess.shape), np.float32)
    with ThreadPoolExecutor(threads) as pool, showing_progress(False):
        calls = {
            "wide": lambda: list(map(runner.run, [pixels] * threads)),
            "narrow": lambda: list(pool.map(narrow.run, [pixels] * threads)),
        }
        seconds = time_interleaved(calls, rounds=3).seconds
    if (gain := float(np.median(seconds["wide"] / seconds["narrow"]))) <= 1:
        return runner
    notice(f"Running {threads} batches side by side, which is {gain:.2f} times as fast here")
    return narrow
