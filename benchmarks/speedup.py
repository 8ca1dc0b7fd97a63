"""A folder from `tersa speedup` beside its peers, in one run.

    python benchmarks/speedup.py MODEL FOLDER IMAGES

Accuracy is measured on those of IMAGES that did not steer the search.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

from tersa.adapt.importer import import_vit
from tersa.data.dataset import Listing
from tersa.data.stream import Stream
from tersa.deploy.export import export
from tersa.deploy.modules import torch_threads
from tersa.deploy.session import Session
from tersa.jobs.sources import open_source, original_run
from tersa.jobs.speedup.budget import EmbeddingBudget, TopOneBudget
from tersa.jobs.speedup.job import SEARCHED_REDUCERS
from tersa.jobs.speedup.sample import Part
from tersa.measure import fidelity
from tersa.measure.intervals import mean_estimate
from tersa.measure.machine import describe_machine
from tersa.measure.operations import count_gmacs
from tersa.measure.timer import on_input, race
from tersa.models.spec import Reduction

THREADS = 2
CPU = torch.device("cpu")


class Wrapped(torch.nn.Module):
    def __init__(self, source):
        super().__init__()
        self.module, self.call = source.module, source.forward

    def forward(self, pixel_values):
        return self.call(self.module, pixel_values)


def peers(source, example):
    """The original in ONNX Runtime: float32, and dynamic int8 by each usual route."""
    with tempfile.TemporaryDirectory() as scratch:
        traced, fused, legacy = (Path(scratch, f"{name}.onnx") for name in ("traced", "fused", "legacy"))
        inputs = (Wrapped(source).eval(), (torch.from_numpy(example),))
        torch.onnx.export(
            *inputs, traced, dynamic_shapes=({0: "batch"},), opset_version=23, external_data=False, verbose=False
        )
        torch.onnx.export(
            *inputs, legacy, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, opset_version=17, dynamo=False
        )
        arch = source.spec.architecture
        optimize_model(str(legacy), "vit", arch.heads, arch.width, opt_level=0).save_model_to_file(str(fused))
        runs = {"ONNX Runtime fp32": Session(traced.read_bytes(), THREADS)}
        for name, path in {"opset 23": traced, "opset 17": legacy, "transformer optimiser": fused}.items():
            model, quantized = onnx.load(path), path.with_suffix(".int8")
            del model.graph.value_info[:]  # stale once the quantiser transposes a weight
            quantize_dynamic(
                model,
                quantized,
                op_types_to_quantize=["MatMul", "Attention"] if path == fused else ["MatMul"],
                per_channel=True,
                reduce_range=True,
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )
            runs[f"ONNX Runtime int8, {name}"] = Session(quantized.read_bytes(), THREADS)
        return runs


def unseen_images(folder, spec, report):
    dataset, seen = Listing(folder).matched(spec.labels), set(report["images"]["search"])
    unseen = dataset.subset(index for index, name in enumerate(dataset.names) if name not in seen)
    positions, pictures = zip(*Stream(unseen.pictures, spec.preprocess), strict=True)
    unseen = unseen.subset(positions)
    return Part(unseen.names, list(pictures), np.array(unseen.labels), spec.preprocess)


def show(estimate, form=".2f"):
    return f"{estimate.value:{form}} ({estimate.low:{form}} to {estimate.high:{form}})"


def speed(runs, images, batch):
    """Prints the table, and returns the fastest peer's name."""
    timings = race(on_input(runs, images.batch(batch)), rounds=30 if batch == 1 else 8, time_limit=120)
    print(f"\n| batch {batch}, {timings.rounds} rounds | ms per image | Tersa is faster by |\n|---|---|---|")
    for name in runs:
        print(
            f"| {name} | {timings.milliseconds(name).value / batch:.1f} | {show(timings.speedup('Tersa', over=name))} |"
        )
    return min(runs.keys() - {"Tersa"}, key=lambda name: timings.milliseconds(name).value)


def accuracy(runs, budget, images, original):
    for name, run in runs.items():
        print(f"\n{name}, on {len(images)} unseen images")
        for figure, estimate in budget.quality(original, images.outputs(run, 1, name), images.labels).items():
            print(f"  {figure}: {show(estimate, '.4f')}")


def reducers(vit, schedule, images, original):
    """Every reducer on the chosen schedule, in float32, so that only the reducer differs."""
    print("\n| reducer | GMAC | KL, or 1 − cosine | minus tome's | as a share of tome's |\n|---|---|---|---|---|")
    losses, gmacs = {}, {}
    for name in SEARCHED_REDUCERS:
        reduced = vit.reduced(Reduction(reducer=name, schedule=schedule))
        new, gmacs[name] = images.outputs(Session(export(reduced), THREADS), 1, name), count_gmacs(reduced.spec)
        losses[name] = fidelity.kl_divergence(original, new) if vit.labels else 1 - fidelity.cosine(original, new)
    for name, loss in losses.items():
        figures = (show(mean_estimate(values), ".4f") for values in (loss, loss - losses["tome"]))
        print(f"| {name} | {gmacs[name]:.2f} | {' | '.join(figures)} | {loss.mean() / losses['tome'].mean():.2f} |")


def predict_rate(folder, path, run, images):
    """The whole command, start-up included, against bare calls of the model just before and after it."""
    pixels, shares = images.batch(1), []
    command = [sys.executable, "-m", "tersa", "predict", folder, path, "--batch", "1", "--threads", str(THREADS)]

    def bare_rate(calls=120):
        start = time.perf_counter()
        for _ in range(calls):
            run(pixels)
        return calls / (time.perf_counter() - start)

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
    parser.add_argument("images", type=Path)
    parser.add_argument("--speed-only", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    source, report = open_source(arguments.model), json.loads((arguments.folder / "report.json").read_text())
    images = unseen_images(arguments.images, source.spec, report)
    tersa = Session((arguments.folder / "model.onnx").read_bytes(), THREADS)
    runs = {"PyTorch fp32": original_run(source, CPU), **peers(source, images.batch(2)), "Tersa": tersa}
    print(describe_machine(CPU, THREADS), report["chosen"], sep="\n")
    best_peer = speed(runs, images, 1)
    speed(runs, images, 16)
    predict_rate(arguments.folder, arguments.images, tersa, images)
    if arguments.speed_only:
        return
    original = images.outputs(runs["PyTorch fp32"], 4, "Original")
    budget = (TopOneBudget if source.spec.labels else EmbeddingBudget)(**report["budget"])
    accuracy({name: runs[name] for name in (best_peer, "Tersa")}, budget, images, original)
    reducers(import_vit(source), tuple(report["chosen"]["schedule"]), images, original)


if __name__ == "__main__":
    with torch_threads(THREADS):
        main()
