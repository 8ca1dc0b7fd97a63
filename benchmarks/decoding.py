"""What reduced decoding saves: a saved folder's time from a JPEG's bytes to its answer, with and without it.

python benchmarks/decoding.py FOLDER IMAGES
"""

import argparse
from functools import partial
from pathlib import Path

import tersa
from tersa.data.images import find_images
from tersa.measure.timer import Sweep, time_interleaved

THREADS, IMAGES = 2, 8


def answer(model, preprocess, content):
    return model.session(preprocess(content)[None])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("images", type=Path)
    arguments = parser.parse_args()
    model = tersa.load(arguments.folder, threads=THREADS)
    contents = [file.read_bytes() for file in find_images(arguments.images)[:IMAGES]]
    calls = {
        name: Sweep(partial(answer, model, model.preprocess.with_reduced_decoding(reduced)), contents)
        for name, reduced in (("full", False), ("reduced", True))
    }
    timings = time_interleaved(calls, rounds=12)
    print(*(f"{name}: {timings.milliseconds(name):.1f} ms" for name in calls), sep="\n")
    print(f"{timings.speedup('reduced', over='full'):.2f} times as fast")


if __name__ == "__main__":
    main()
