"""A folder of the target cuda beside `torch.compile` in half precision, on a GPU.

    python benchmarks/gpu.py MODEL FOLDER [--batch 64]

Every call takes float32 pixels from the host, and brings its outputs back.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import tersa
from tersa.adapt.source import Callee
from tersa.deploy.devices import as_run, find_device
from tersa.deploy.folder import read_manifest
from tersa.deploy.targets import find_target, read_compiled
from tersa.jobs.kinds import resolve
from tersa.measure.machine import describe_machine
from tersa.measure.timer import on_input, time_interleaved

PEER = "torch.compile, float16"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch", type=int, default=64)
    arguments = parser.parse_args()

    target, manifest = find_target("cuda"), read_manifest(arguments.folder)
    device, source = find_device(target.prepare("cuda")), resolve(arguments.model).source()
    compiled = torch.compile(Callee(source.module, source.forward).eval().to(device).half(), mode="max-autotune")
    runs = {
        PEER: as_run(lambda pixels: compiled(pixels.half()).float(), device),
        "model.onnx in the CUDA provider": target.open(read_compiled(arguments.folder, manifest), None),
        "CUDA graph": as_run(tersa.load(arguments.folder, device="cuda")),
    }
    pixels = np.random.default_rng(0).standard_normal((arguments.batch, *manifest.spec.preprocess.shape), np.float32)
    timings = time_interleaved(on_input(runs, pixels), warm_ups=4)
    print(describe_machine(device, 1), f"\n| Batch {arguments.batch} | ms | Times faster than {PEER} |\n|---|---|---|")
    for name in runs:
        print(f"| {name} | {timings.milliseconds(name).value:.1f} | {timings.speedup(name, over=PEER):.2f} |")


if __name__ == "__main__":
    main()
