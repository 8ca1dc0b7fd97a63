"""A folder from `tersa speedup` beside its peers, in one run.

    python benchmarks/speedup.py MODEL FOLDER IMAGES [MORE_IMAGES...]

IMAGES are those that made the folder. Speed and accuracy are measured on the ones that nothing was chosen on, and on
all of MORE_IMAGES.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
from peers import peers
from unseen import unseen_images

from tersa.adapt.importer import import_vit
from tersa.data.listing import Listing
from tersa.deploy.devices import torch_threads
from tersa.deploy.export import export
from tersa.deploy.folder import read_manifest
from tersa.deploy.modules import original_run
from tersa.deploy.session import Session
from tersa.deploy.targets import open_folder
from tersa.jobs.kinds import resolve
from tersa.jobs.speedup.job import SEARCHED_REDUCERS
from tersa.jobs.speedup.sample import draw_sample
from tersa.jobs.speedup.schedules import feasible
from tersa.jobs.tasks.classify import TopOneBudget
from tersa.jobs.tasks.embedding import EmbeddingBudget
from tersa.measure import fidelity
from tersa.measure.intervals import mean_estimate, share_estimate
from tersa.measure.machine import describe_machine
from tersa.measure.operations import count_gmacs
from tersa.measure.timer import Sweep, time_interleaved
from tersa.models.spec import Reduction
from tersa.nn.reducers import REDUCERS

THREADS, CALIBRATION_IMAGES = 2, 48
TABLES = ["speed", "batch", "accuracy", "predict", "reducers"]
SLOW = "Tersa, an image that falls back"
CPU = torch.device("cpu")


def speed(runs, images, batch):
    """Prints the table, and returns the fastest peer's name. Each of Tersa's samples is a mean over the images."""
    tersa, starts = runs["Tersa"], range(0, len(images) - batch + 1, batch)
    batches = [images.batch(batch, at) for at in starts]
    # The int8 peers' samples are means too, so that a busy moment costs them as much.
    calls = {name: Sweep(run, batches[: max(16 // batch, 1) if "int8" in name else 1]) for name, run in runs.items()}
    calls["Tersa"] = Sweep(tersa, batches)
    drafted = images.outputs(lambda pixels: tersa.route(pixels)[1], batch, "Routing")
    if drafted.any():
        hard = images.subset(np.flatnonzero(~drafted).tolist())
        calls[SLOW] = Sweep(tersa, [hard.batch(batch, at) for at in range(0, 16, batch)])
    timings = time_interleaved(calls, rounds=12 if batch == 1 else 6, time_limit=90, warm_ups=2 if batch == 1 else 1)
    print(f"\n| batch {batch}, {timings.rounds} rounds | ms per image | Tersa is faster by |\n|---|---|---|")
    for name in calls:
        print(
            f"| {name} | {timings.milliseconds(name).value / batch:.1f} | {timings.speedup('Tersa', over=name):.2f} |"
        )
    best = min((name for name in runs if "int8" in name), key=lambda name: timings.milliseconds(name).value)
    if drafted.any():
        print(f"\nThe draft answers {share_estimate(drafted):.1%} of {len(images)} images.")
        print(f"An image that falls back takes {timings.speedup(best, over=SLOW):.2f} times the time of {best}.")
    return best


def accuracy(runs, budget, images, original):
    for name, run in runs.items():
        print(f"\n{name}, on {len(images)} unseen images")
        for figure, estimate in budget.quality(original, images.outputs(run, 1, name), images.labels).items():
            print(f"  {figure}: {estimate:.4f}")


def reducers(vit, schedule, images, original):
    """Every reducer on the chosen schedule, in float32, so that only the reducer differs."""
    print("\n| reducer | GMAC | KL, or 1 − cosine | minus tome's | as a share of tome's |\n|---|---|---|---|---|")
    losses, gmacs = {}, {}
    for name in SEARCHED_REDUCERS:
        counts = feasible(vit.spec.architecture.patches, schedule, REDUCERS[name].fewest)
        reduced = vit.reduced(Reduction(reducer=name, schedule=counts))
        new, gmacs[name] = images.outputs(Session(export(reduced), THREADS), 1, name), count_gmacs(reduced.spec)
        losses[name] = fidelity.kl_divergence(original, new) if vit.labels else 1 - fidelity.cosine(original, new)
    for name, loss in losses.items():
        figures = (f"{mean_estimate(values):.4f}" for values in (loss, loss - losses["tome"]))
        print(f"| {name} | {gmacs[name]:.2f} | {' | '.join(figures)} | {loss.mean() / losses['tome'].mean():.2f} |")


def predict_rate(folder, path, run, images):
    """The whole command, start-up included, against bare calls of the model just before and after it."""
    pixels, shares = [images.batch(1, start) for start in range(120)], []
    command = [sys.executable, "-m", "tersa", "predict", folder, path, "--batch", "1", "--threads", str(THREADS)]

    def bare_rate():
        start = time.perf_counter()
        for one in pixels:
            run(one)
        return len(pixels) / (time.perf_counter() - start)

    before = bare_rate()
    for _ in range(3):
        start = time.perf_counter()
        count = subprocess.run(command, capture_output=True, check=True).stdout.count(b"\n") - 1
        rate, after = count / (time.perf_counter() - start), bare_rate()
        shares.append(2 * rate / (before + after))
        before = after
    print(f"\n`tersa predict` on {count} images, as a share of the model's own rate: {np.round(shares, 2)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    source, report = resolve(arguments.model).source(), json.loads((arguments.folder / "report.json").read_text())
    images = unseen_images(arguments.images, source.spec, report)
    calibration = draw_sample(Listing(arguments.images[0]), source.spec, report["seed"]).search[:CALIBRATION_IMAGES]
    tersa = open_folder(arguments.folder, read_manifest(arguments.folder), THREADS)
    runs = {"PyTorch fp32": original_run(source, CPU), **peers(source, calibration, THREADS), "Tersa": tersa}
    print(describe_machine(CPU, THREADS), report["chosen"], sep="\n")
    wanted = set(arguments.tables)
    if wanted & {"speed", "accuracy"}:
        best_peer = speed(runs, images, 1)
    if "batch" in wanted:
        speed(runs, images, 16)
    if "predict" in wanted:
        predict_rate(arguments.folder, arguments.images[0], tersa, images)
    if wanted & {"accuracy", "reducers"}:
        original = images.outputs(runs["PyTorch fp32"], 4, "Original")
    if "accuracy" in wanted:
        budget = (TopOneBudget if source.spec.labels else EmbeddingBudget)(**report["budget"])
        accuracy({name: runs[name] for name in (best_peer, "Tersa")}, budget, images, original)
    if "reducers" in wanted:
        reducers(import_vit(source), tuple(report["chosen"]["schedule"]), images, original)


if __name__ == "__main__":
    with torch_threads(THREADS):
        main()
