"""A trained UniForm beside EfficientViT, as a user runs them: in plain ONNX Runtime sessions.

    python benchmarks/uniform.py FOLDER [PEER]

FOLDER is from `tersa train uniform_t`. After a call, a session's threads spin for a while, and take the cores from
another session. So each model is timed alone, once the others are at rest, and then in turns with no rest.
"""

import argparse
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import timm
from timm.utils.onnx import onnx_export

from tersa.kinds import resolve
from tersa.measure.timer import time_interleaved

ROUNDS, REST_SECONDS = 20, 0.2


def plain_session(file, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    pixels = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    return partial(session.run, None, {session.get_inputs()[0].name: pixels})


def resting():
    """Waits whenever another model's turn comes."""
    last = [None]

    def rest(name):
        time.sleep(REST_SECONDS * (name != last[0]))
        last[0] = name

    return rest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("peer", nargs="?", default="efficientvit_m0")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        files = {"timm's export": Path(scratch, "timm.onnx"), "Tersa's export": Path(scratch, "tersa/model.onnx")}
        onnx_export(timm.create_model(arguments.peer), files["timm's export"], batch_size=1)
        resolve(arguments.peer, for_inference=True).for_timing(Path(scratch, "tersa"))
        print(f"| Sessions | UniForm, ms | Faster than {' | Than '.join(files)} |\n|---|---|---|---|")
        for title, threads, rest in [
            ("Each alone, on two threads", 2, resting()),
            ("Each alone, on one thread", 1, resting()),
            ("In turns, on two threads", 2, lambda _: None),
        ]:
            every = files | {"UniForm": arguments.folder / "model.onnx"}
            runs = {name: plain_session(file, threads) for name, file in every.items()}
            timings = time_interleaved(runs, ROUNDS, prepare=rest)
            gains = " | ".join(f"{timings.speedup('UniForm', over=name):.2f}" for name in files)
            print(f"| {title} | {timings.milliseconds('UniForm').value:.1f} | {gains} |", flush=True)


if __name__ == "__main__":
    main()
