"""The segmenter of `cells_segmenter.py` at several budgets, beside its peers, on images that no step saw.

python benchmarks/segment.py OUT --max-drop 2 10 20
"""

import argparse
import logging
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from cells_segmenter import CLASSES, PREPROCESS, Segmenter
from peers import exported_peers
from speedup import CALIBRATION_IMAGES, CPU, THREADS, speed
from unseen import private_report, read_images, search_images

import tersa
from tersa.data.listing import Listing
from tersa.deploy.runner import Runner
from tersa.kinds import resolve
from tersa.measure.machine import describe_machine
from tersa.models.devices import torch_threads
from tersa.tasks import find_task


def sped_up(model, home, budgets):
    """Each budget resumes the work of the one before."""
    earlier = None
    for budget in budgets:
        if not (folder := home / f"fast-{budget:g}").exists():
            if earlier:
                shutil.copytree(f"{earlier}.work", f"{folder}.work", dirs_exist_ok=True)
            options = {"task": "segment", "classes": CLASSES, "preprocess": PREPROCESS, "threads": THREADS}
            tersa.speedup(model, home / "train", budget, output=folder, resume=True, **options)
        yield (earlier := folder)


def accuracy(runs, original, spec, test):
    task = find_task(spec)
    images = replace(read_images(test, spec), scored=task.scored)
    expected = images.outputs(original, 1, "Original")
    budget = task.budget({"max_drop": 2}, expected, [])
    print(f"\n| on {len(images)} images | mean IoU with the original | with the true masks |")
    for name, run in runs.items():
        kept = budget.quality(expected, images.outputs(run, 1, name), images.labels)["mean_iou"]
        true = task.evaluate(Runner(spec, run, name, 1), Listing(test))
        print(f"| {name} | {kept:.1%} | {true['miou']:.1%} {np.round(true['miou_interval'], 3)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path)
    parser.add_argument("--max-drop", type=float, nargs="+", default=[2])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    model, home = Segmenter(arguments.home).eval(), arguments.home
    made = list(sped_up(model, home, arguments.max_drop))
    folders = {folder.name: tersa.load(folder, threads=THREADS) for folder in made}
    spec, reports = folders[made[0].name].spec, list(map(private_report, made))
    calibration = search_images(home / "train", spec, reports[0], CALIBRATION_IMAGES // 4)
    peers = exported_peers(resolve(model, PREPROCESS).original(), calibration, THREADS)
    print(
        describe_machine(CPU, THREADS),
        *(f"{one['verdict']} {one['stages'][0]['description']}" for one in reports),
        sep="\n",
    )
    best = speed(peers, folders, read_images(home / "test", spec, count=2), 1)
    runs = {best: peers[best]} | {name: one.session for name, one in folders.items()}
    accuracy(runs, peers["ONNX Runtime fp32"], spec, home / "test")


if __name__ == "__main__":
    with torch_threads(THREADS):
        main()
