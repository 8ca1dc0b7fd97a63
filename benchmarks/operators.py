"""Where a saved ViT spends its time, by operator, beside the limit that this machine's best int8 product sets.

python benchmarks/operators.py FOLDER

The input is noise, so a model with a draft shows its slow case: the draft and then the fallback.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

from tersa.deploy.folder import read_manifest
from tersa.graph.files import INPUT
from tersa.graph.saving import session_of
from tersa.graph.session import Session
from tersa.graph.writer import Writer
from tersa.measure.operations import count_gmacs
from tersa.measure.timer import time_interleaved
from tersa.resources import default_threads

CALLS, WARM_UPS = 40, 3
PRODUCTS = "Int8 products, with their rounding and bias"
GROUPS = {
    "DynamicQuantizeMatMul": PRODUCTS,
    "MatMulIntegerToFloat": PRODUCTS,
    "Attention": "Attention, fused: two float32 products and a softmax",
    "Gelu": "GELU",
    "LayerNormalization": "LayerNorm and residuals",
    "SkipLayerNormalization": "LayerNorm and residuals",
    "Add": "LayerNorm and residuals",
}


def profile(model, pixels, threads):
    """Each node's median milliseconds, by its name and operator."""
    with tempfile.TemporaryDirectory() as scratch:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_profiling = threads, True
        options.profile_file_prefix = f"{scratch}/profile"
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        for _ in range(CALLS):
            session.run(None, {INPUT: pixels})
        events = json.loads(Path(session.end_profiling()).read_text())
    times = defaultdict(list)
    for event in events:
        # These two hold the other nodes, whose time would count twice.
        if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in ("Scan", "If"):
            times[event["name"], event["args"]["op_name"]].append(event["dur"] / 1000)
    return {node: statistics.median(calls[WARM_UPS:]) for node, calls in times.items()}


def bare_product(rows, inner, columns, threads):
    """A call that is nothing but int8 products on weights in the cache, and its GMAC."""
    writer, weight = Writer.new((rows, inner)), np.random.default_rng(0).integers(-63, 64, (inner, columns), np.int8)
    product = writer.op("MatMulInteger", writer.op("Cast", writer.input, to=onnx.TensorProto.UINT8), weight)
    first = writer.op("Cast", writer.slice(product, stop=1), to=onnx.TensorProto.FLOAT)
    session = session_of(writer.finish(first, (rows, 1)), threads)
    return partial(session, np.ones((rows, inner), np.float32)), rows * inner * columns / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=default_threads())
    arguments = parser.parse_args()
    spec, model = read_manifest(arguments.folder).spec, (arguments.folder / "model.onnx").read_bytes()
    pixels = np.random.default_rng(0).standard_normal((1, 3, *spec.preprocess.crop), np.float32)

    groups = Counter()
    for (_, operator), milliseconds in profile(model, pixels, arguments.threads).items():
        groups[GROUPS.get(operator, "Merging, and the rest")] += milliseconds
    print("| Operators | ms | Share |\n|---|---|---|")
    for group, milliseconds in groups.most_common():
        print(f"| {group} | {milliseconds:.1f} | {milliseconds / groups.total():.1%} |")

    products = {str(rows): bare_product(rows, 768, 3072, arguments.threads) for rows in (192, 768, 3072)}
    runs = {name: run for name, (run, _) in products.items()}
    timings = time_interleaved(runs | {"model": partial(Session(model, arguments.threads), pixels)})
    rate = max(1000 * gmacs / timings.milliseconds(name).value for name, (_, gmacs) in products.items())
    gmacs, taken = (
        count_gmacs(spec) + sum(count_gmacs(draft.trunk) for draft in spec.drafts),
        timings.milliseconds("model").value,
    )
    limit = 1000 * gmacs / rate
    print(f"\n{gmacs:.2f} GMAC at the best int8 rate, {rate:.0f} GMAC/s, would take {limit:.1f} ms.")
    print(f"The model takes {taken:.1f} ms, which is {taken / limit:.2f} times that.")


if __name__ == "__main__":
    main()
