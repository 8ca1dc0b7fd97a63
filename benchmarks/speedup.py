"""Folders from `tersa speedup` beside their peers, in one run.

    python benchmarks/speedup.py MODEL IMAGES FOLDER... [--unseen IMAGES]

IMAGES are those that made the folders. Without --unseen, speed and accuracy are measured on the calibration set.
"""

import argparse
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
from peers import compiled_peer, exported_peers
from unseen import private_report, search_images, unseen_images

import tersa
from tersa.deploy.export import export
from tersa.deploy.modules import original_run
from tersa.deploy.session import Session
from tersa.jobs.speedup.search.tokens import SEARCHED_REDUCERS
from tersa.jobs.speedup.tiers import find_tier
from tersa.kinds import resolve
from tersa.measure import fidelity
from tersa.measure.intervals import mean_estimate, share_estimate
from tersa.measure.machine import describe_machine
from tersa.measure.operations import count_gmacs
from tersa.measure.timer import Sweep, time_interleaved
from tersa.models.devices import torch_threads
from tersa.models.schedules import feasible
from tersa.models.spec import Reduction
from tersa.nn.reducers import REDUCERS
from tersa.tasks import find_task

THREADS, CALIBRATION_IMAGES = 2, 48
TABLES = ["speed", "batch", "accuracy", "compile", "predict", "reducers"]
CPU = torch.device("cpu")


def timed(run, pixels):
    start = time.perf_counter()
    run(pixels)
    return time.perf_counter() - start


def speed(peers, folders, images, batch):
    """Prints the table, and returns the fastest int8 peer's name. A sample of a cascade is a mean over all images."""
    batches = [images[at : at + batch].pixels() for at in range(0, len(images) - batch + 1, batch)]
    # The int8 peers' samples are means too, so that a busy moment costs them as much.
    calls = {name: Sweep(run, batches[: max(12 // batch, 1) if "int8" in name else 1]) for name, run in peers.items()}
    for name, model in folders.items():
        calls[name] = Sweep(model.session, batches if model.spec.cascade else batches[: max(12 // batch, 1)])
    timings = time_interleaved(calls, rounds=7 if batch == 1 else 3, time_limit=120, warm_ups=1)
    print(f"\n| batch {batch}, {timings.rounds} rounds | ms per image | {' | '.join(folders)} |")
    for name in calls:
        leads = " | ".join(f"{timings.speedup(folder, over=name):.2f}" for folder in folders)
        print(f"| {name} | {timings.milliseconds(name).value / batch:.1f} | {leads} |", flush=True)
    return min((name for name in peers if "int8" in name), key=lambda name: timings.milliseconds(name).value)


def by_image(name, model, report, peer, images):
    """The slow images, and those that the fallback answers, each timed beside the peer."""
    pixels, stages = list(images.batches(1, name)), report["stages"]
    seconds = np.array([timed(model.session, one) for one in pixels])
    logits, drafted = map(np.concatenate, zip(*map(model.route, pixels), strict=True))
    cost = report["cost"]
    print(f"\n{name}: {'; then '.join(stage['description'] for stage in stages)}")
    print(f"  {cost['file_mb']:.0f} MB on disk, and {cost['memory_mb']:.0f} MB in memory")
    print(f"  A draft answers {share_estimate(drafted):.1%}. The mean is {1000 * seconds.mean():.1f} ms.")
    slow = np.argsort(seconds)[int(0.99 * (len(seconds) - 1))]
    close_call = next((stage["threshold"] or 0 for stage in stages if not stage["draft"]), 0)
    fallen_back = np.flatnonzero(~drafted & (np.diff(np.sort(logits)[:, -2:])[:, 0] > 2 * close_call))[:8]
    groups = {"The 99th percentile": [slow]} | ({"The fallback's": fallen_back} if len(fallen_back) else {})
    calls = {title: Sweep(model.session, [pixels[n] for n in chosen]) for title, chosen in groups.items()}
    timings = time_interleaved(calls | {"peer": Sweep(peer, pixels[:8])}, rounds=7)
    for title in groups:
        print(
            f"  {title}: {timings.milliseconds(title):.1f} ms, {timings.speedup('peer', over=title):.2f} of the peer's"
        )


def accuracy(runs, budget, images, original):
    for name, run in runs.items():
        print(f"\n{name}, on {len(images)} images")
        for figure, estimate in budget.quality(original, images.outputs(run, 1, name), images.labels).items():
            print(f"  {figure}: {estimate:.4f}", flush=True)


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
    pixels, shares = list(images[:120].batches(1, "")), []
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
    parser.add_argument("images", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--unseen", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES[:3])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    tier, wanted = find_tier(resolve(arguments.model)), set(arguments.tables)
    folders = {folder.name: tersa.load(folder, threads=THREADS) for folder in arguments.folders}
    reports = {folder.name: private_report(folder) for folder in arguments.folders}
    first, report = folders[arguments.folders[0].name], reports[arguments.folders[0].name]
    images = unseen_images(arguments.unseen, arguments.images, first.spec, report)
    calibration = search_images(arguments.images, first.spec, report, CALIBRATION_IMAGES)
    peers = {"PyTorch fp32": original_run(tier.original, CPU), **exported_peers(tier.original, calibration, THREADS)}
    peers |= compiled_peer(tier.original) if "compile" in wanted else {}
    print(describe_machine(CPU, THREADS), *(one["verdict"] for one in reports.values()), sep="\n")
    if wanted & {"speed", "accuracy"}:
        best = speed(peers, folders, images, 1)
    for name in folders if "speed" in wanted else ():
        by_image(name, folders[name], reports[name], peers[best], images)
    if "batch" in wanted:
        speed({name: run for name, run in peers.items() if "int8" in name}, folders, images, 16)
    if "predict" in wanted:
        predict_rate(arguments.folders[0], arguments.images, first.session, images)
    if wanted & {"accuracy", "reducers"}:
        original = images.outputs(peers["ONNX Runtime fp32"], 4, "Original")
    if "accuracy" in wanted:
        task = find_task(first.spec)
        budget = task.budget(task.tolerance({}), original, [])
        accuracy({best: peers[best]} | {name: one.session for name, one in folders.items()}, budget, images, original)
    if "reducers" in wanted:
        reducers(tier.vit, tuple(report["chosen"]["schedule"]), images, original)


if __name__ == "__main__":
    with torch_threads(THREADS):
        main()
