"""Folders of one ViT for several targets, beside OpenVINO's own int8 and the default target, in one run.

    python benchmarks/targets.py MODEL IMAGES FOLDER... [--unseen IMAGES] [--classes FILE]

The folders come from `tersa speedup MODEL IMAGES`, with one seed. The fastest token schedule that the first one's
search found within the budget is also built for every target, with no draft, so that only the target differs.
"""

import argparse
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from peers import in_openvino
from unseen import builder_of, private_report, search_images, unseen_images

import tersa
from tersa.adapt.source import FunctionModule
from tersa.kinds import resolve
from tersa.levers.int8 import Int8
from tersa.levers.tokens import TokenReduction
from tersa.measure.intervals import share_estimate
from tersa.measure.machine import describe_machine
from tersa.measure.timer import Sweep, time_interleaved
from tersa.models.devices import torch_threads

THREADS, CALIBRATION_IMAGES, TIMED_IMAGES = 2, 12, 100
PEERS = "OpenVINO int8, NNCF", "OpenVINO"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--unseen", type=Path, help="to time on, in place of the calibration set")
    parser.add_argument("--classes", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    source = resolve(arguments.model, classes=arguments.classes).source()
    report = private_report(arguments.folders[0])
    images = unseen_images(arguments.unseen, arguments.images, source.spec, report, count=TIMED_IMAGES)
    calibration = search_images(arguments.images, source.spec, report, CALIBRATION_IMAGES)
    batches, example = list(images.batches(1, "")), torch.from_numpy(images.batch(2))

    peers = in_openvino(FunctionModule(source.module, source.forward).eval(), example, calibration, True, THREADS)
    calls = {name: Sweep(run, batches[:3]) for name, run in peers.items()}
    for folder in arguments.folders:
        session = (fast := tersa.load(folder, threads=THREADS)).session
        calls[folder.name] = Sweep(session, batches if fast.spec.cascade else batches[:3])
        if fast.spec.cascade:
            drafted = np.concatenate([session.route(pixels)[1] for pixels in batches])
            print(f"The draft of {folder.name} answers {share_estimate(drafted):.0%} of {len(batches)} images.")
            calls[f"{folder.name}, an image that falls back"] = Sweep(session, [batches[drafted.argmin()]])
    fastest = max((one for one in report["frontier"] if one["budget_spent"] <= 1), key=lambda one: one["speedup"])
    reduction = TokenReduction(fastest["reducer"], tuple(fastest["schedule"]))
    for name in "onnxruntime", "portable", "openvino":
        builder = builder_of(arguments.model, calibration[:8], THREADS, name, classes=arguments.classes)
        for plan in (*builder.exact, reduction), (*builder.exact, reduction, Int8()):
            calls[f"{name} {builder.precision(plan)}"] = Sweep(builder.runtime(plan), batches[:3])
    timings = time_interleaved(calls, rounds=8, time_limit=110, warm_ups=1)

    print(describe_machine(torch.device("cpu"), THREADS), reduction, sep="\n")
    baselines = [*PEERS, "onnxruntime fp32", "onnxruntime int8"]
    print(f"\n| Times faster than | ms | {' | '.join(baselines)} |\n{'|---' * 6}|")
    for name in calls:
        ratios = " | ".join(f"{timings.speedup(name, over=baseline):.2f}" for baseline in baselines)
        print(f"| {name} | {timings.milliseconds(name).value:.1f} | {ratios} |")


if __name__ == "__main__":
    with torch_threads(THREADS):
        main()
