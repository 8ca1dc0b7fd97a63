"""How the gain from merging grows with the picture's side.

python benchmarks/resolution.py IMAGES

Nothing is searched: each size gets the same three cuts, so all of the photos are unseen.
"""

import argparse
from pathlib import Path

import torch
from unseen import builder_of, read_images

import tersa
from tersa.levers.int8 import Int8
from tersa.levers.shortcut import Shortcut
from tersa.levers.tokens import TokenReduction
from tersa.measure import fidelity
from tersa.measure.intervals import mean_estimate
from tersa.measure.timer import on_input, time_interleaved
from tersa.models.devices import as_run
from tersa.resources import default_threads

# No weights were trained at 512, so those of 384 get their positions resampled.
MODELS = {224: "google/vit-base-patch16-224", 384: "google/vit-base-patch16-384", 512: "google/vit-base-patch16-384"}
KEEP_RATES = 0.7, 0.5, 0.35
CUTS = 3, 6, 9
CALIBRATION_IMAGES = 4


def rows(side, folder, count):
    vit = tersa.reduce_tokens(MODELS[side], keep_rate=1, image_size=side)
    arch, sample = vit.spec.architecture, read_images(folder, vit.spec, count=count + CALIBRATION_IMAGES)
    images, builder = sample[:count], builder_of(vit, sample[count:], default_threads())
    original, plans = images.outputs(as_run(vit), 1, ""), {"whole": (Int8(),)}
    for rate in KEEP_RATES:
        counts = (round(arch.patches * rate ** sum(cut <= block for cut in CUTS)) for block in range(1, arch.depth))
        plans[str(rate)] = Shortcut(), TokenReduction("peaks", tuple(counts)), Int8()
    runs = {name: builder.runtime(plan) for name, plan in plans.items()}
    timings = time_interleaved(on_input(runs, images.batch(1)), rounds=8)
    for name in map(str, KEEP_RATES):
        kl = mean_estimate(fidelity.kl_divergence(original, images.outputs(runs[name], 1, "")))
        yield f"| {side} | {name} | {timings.speedup(name, over='whole'):.2f} | {kl:.3f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=48)
    arguments = parser.parse_args()
    torch.set_num_threads(default_threads())
    print("| Side | Kept at each cut | Faster than all tokens in int8 | KL, nats |\n|---|---|---|---|")
    for side in MODELS:
        for row in rows(side, arguments.images, arguments.count):
            print(row, flush=True)


if __name__ == "__main__":
    main()
