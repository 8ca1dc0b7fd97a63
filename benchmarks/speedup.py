"""Folders from `tersa speedup` beside their peers, in one run. It takes any model and task.

    python benchmarks/speedup.py MODEL IMAGES FOLDER... [--unseen IMAGES] [--batch N]

IMAGES are those that made the folders. Without --unseen, speed and accuracy are measured on the calibration set.
"""

import argparse
import logging
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from peers import before_decoding, exported_peers
from unseen import private_report, search_images, unseen_images

import tersa
from tersa.kinds import resolve
from tersa.measure import fidelity
from tersa.measure.intervals import share_estimate
from tersa.measure.machine import describe_machine
from tersa.measure.timer import Sweep, time_interleaved
from tersa.models.devices import torch_threads
from tersa.tasks import find_task

THREADS, CALIBRATION_IMAGES, ROUNDS = 2, 48, 7
TIMED_IMAGES, FEW = 400, 8  # for a cascade, and for a model whose time does not depend on the image
NEAR = 0.01  # the cosine distance within which an embedding counts as unchanged
TRUE_DROPS = "measured_drop", "true_iou_drop", "true_r2_drop", "true_map_drop"
COLUMNS = {
    "lead": "Lead over the peer",
    "peer": "The fastest int8 peer",
    "peer_changes": "It changes",
    "changes": "Tersa changes",
    "drop": "Drop on the labels, in points",
    "slow": "99th percentile, in the peer's times",
    "file": "File, MB",
}


class Comparison:
    """One model's peers, for any number of its folders."""

    def __init__(self, original, calibration):
        network, self.decode = before_decoding(original)
        self.peers = exported_peers(network, calibration, THREADS)
        self.exact = self.peers["ONNX Runtime fp32"]
        rounded = {name: Sweep(run, [calibration.batch(1)]) for name, run in self.peers.items() if "int8" in name}
        timings = time_interleaved(rounded, ROUNDS)
        self.contenders = sorted(rounded, key=lambda name: timings.milliseconds(name).value)[:2]
        self.outputs = {}

    def rows(self, folders, images, batch=1):
        """The figures of each folder. A cascade's time is its mean over the images."""
        models = {folder: tersa.load(folder, threads=THREADS) for folder in folders}
        task = find_task(next(iter(models.values())).spec)
        images = replace(images, scored=task.scored)
        batches = [some.pixels() for some in images[:TIMED_IMAGES].subsets(batch, "") if len(some) == batch]
        calls = {name: Sweep(self.peers[name], batches[:FEW]) for name in self.contenders}
        for folder, model in models.items():
            calls[str(folder)] = Sweep(model.session, batches if model.spec.cascade else batches[:FEW])
        timings = time_interleaved(calls, ROUNDS, time_limit=45, warm_ups=1)
        peer = min(self.contenders, key=lambda name: timings.milliseconds(name).value)
        original, of_peer = self.run_once(self.exact, images), self.run_once(self.peers[peer], images)
        budget = task.budget(task.tolerance({}), original, [])
        rows = {}
        for folder, model in models.items():
            outputs = images.outputs(model.session, batch, folder.name)
            quality = budget.quality(original, outputs, images.labels)
            drop = next(filter(None, map(quality.get, TRUE_DROPS)), None)
            rows[folder] = {
                "lead": f"{timings.speedup(str(folder), over=peer):.2f}",
                "peer": f"{peer.replace(' int8', '')}, {timings.milliseconds(peer).value / batch:.1f} ms",
                "peer_changes": changes(task, budget, original, of_peer, images),
                "changes": changes(task, budget, original, outputs, images),
                "drop": f"{drop:.1f}" if drop else "",
                "slow": f"{self.slow_case(model, peer, batches):.2f}",
                "file": f"{private_report(folder)['cost']['file_mb']:.0f}",
            }
        return rows

    def run_once(self, run, images):
        if (key := (run, images.key)) not in self.outputs:
            self.outputs[key] = images.outputs(lambda pixels: self.decode(run(pixels)), 1, "A peer")
        return self.outputs[key]

    def slow_case(self, model, peer, batches):
        """The batch at the 99th percentile of the times, timed again beside the peer."""
        seconds = [
            min(timed(model.session, pixels) for _ in range(2))
            for pixels in batches[: None if model.spec.cascade else 1]
        ]
        slow = [batches[np.argsort(seconds)[int(0.99 * (len(seconds) - 1))]]]
        timings = time_interleaved({"ours": Sweep(model.session, slow), "peer": Sweep(self.peers[peer], slow)}, ROUNDS)
        return timings.speedup("peer", over="ours").value


def timed(run, pixels):
    start = time.perf_counter()
    run(pixels)
    return time.perf_counter() - start


def changes(task, budget, original, outputs, images):
    """The share of the answers, of the vectors that move far, or of the pixels; or the mAP50 that is lost."""
    if task.decides:
        return f"{share_estimate(budget.gaps(original, outputs) <= 0):.1%}"
    if task.name == "embedding":
        return f"{share_estimate(1 - fidelity.cosine(original, outputs) > NEAR):.1%}"
    if task.name == "detect":
        return f"{budget.quality(original, outputs, images.labels)['map_drop']:.1f} points"
    same = budget.quality(original, outputs, images.labels).get("same_pixels")
    return f"{1 - same.value:.1%}" if same else ""


def print_table(rows, columns=COLUMNS):
    print(f"\n| | {' | '.join(columns.values())} |\n|{'---|' * (1 + len(columns))}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(row.get(key, '') for key in columns)} |", flush=True)


def quiet():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(describe_machine(torch.device("cpu"), THREADS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--unseen", type=Path)
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()
    quiet()
    spec, report = tersa.load(arguments.folders[0]).spec, private_report(arguments.folders[0])
    calibration = search_images(arguments.images, spec, report, CALIBRATION_IMAGES)
    comparison = Comparison(resolve(arguments.model, spec.preprocess, task=spec.task).original(), calibration)
    images = unseen_images(arguments.unseen, arguments.images, spec, report)
    print_table(comparison.rows(arguments.folders, images, arguments.batch))


if __name__ == "__main__":
    with torch_threads(THREADS):
        main()
