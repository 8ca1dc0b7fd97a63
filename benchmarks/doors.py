"""Each way to serve a folder, beside a plain loop of Pillow and ONNX Runtime.

    python benchmarks/doors.py FOLDER IMAGES [--files 15000] [--python PROGRAM]

FOLDER is a classifier's, for the default target. IMAGES are small JPEGs, from which the large ones are made.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import tersa
from tersa.measure.intervals import median_estimate
from tersa.measure.timer import time_interleaved

THREADS, ROUNDS, LARGE = 2, 9, (4000, 3000)
PLAIN = """
import json, sys
import numpy as np, onnxruntime
from PIL import Image

def opened(folder, threads):
    about, options = json.load(open(f"{folder}/tersa.json")), onnxruntime.SessionOptions()
    steps, options.intra_op_num_threads = about["preprocess"], threads
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    mean, std = (255 * np.float32(steps[key]) for key in ("mean", "std"))
    assert steps["resize"] == steps["crop"], "The plain loop does not crop."

    def answer(file):
        image = Image.open(file).convert("RGB")
        image = image.resize(steps["crop"][::-1], Image.Resampling[steps["interpolation"].upper()])
        pixels = (np.asarray(image, np.float32).transpose(2, 0, 1) - mean[:, None, None]) / std[:, None, None]
        logits = session.run(None, {"pixel_values": pixels[None]})[0][0]
        return about["labels"][logits.argmax()], 1 / np.exp(logits - logits.max()).sum()

    return answer
"""
PEAK = "\nprint(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"


def in_one_process(folder, files, title):
    def loaded(file):
        return model(torch.from_numpy(model.preprocess(file))[None]).softmax(1).max(1)

    exec(PLAIN, scope := {})
    plain, predictor = scope["opened"](folder, THREADS), tersa.Predictor(folder, threads=THREADS)
    model = tersa.load(folder, threads=THREADS)
    calls = {
        "plain": lambda: list(map(plain, files)),
        "`Predictor`, one by one": lambda: list(map(predictor, files)),
        "`Predictor`, all at once": lambda: predictor(files),
        "`tersa.load`, one by one": lambda: list(map(loaded, files)),
    }
    timings = time_interleaved(calls, ROUNDS, warm_ups=1, prepare=lambda _: time.sleep(0.2))  # until no thread spins
    for name in list(calls)[1:]:
        print(f"| {name}, {title} | {timings.speedup('plain', over=name):.2f} of the plain loop's time |", flush=True)


def run(python, *arguments):
    """Its seconds, and its last line."""
    started, variables = time.perf_counter(), os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run([python, *map(str, arguments)], env=variables, capture_output=True, check=True)
    return time.perf_counter() - started, done.stdout.splitlines()[-1]


def start_up(python, folder, file):
    plain = f"{PLAIN}\nopened({folder!r}, {THREADS})({file!r}){PEAK}"
    ours = f"import tersa\ntersa.Predictor({folder!r}, threads={THREADS})({file!r}){PEAK}"
    figures = np.array([[run(python, "-c", script) for script in (ours, plain)] for _ in range(1 + ROUNDS)], float)[1:]
    for title, ratios in zip(["Start-up", "Its peak memory"], (figures[:, 0] / figures[:, 1]).T, strict=True):
        print(f"| {title} | {median_estimate(ratios):.2f} of plain ONNX Runtime's |", flush=True)


def command(python, folder, files, count, home, title):
    """The whole command on two cores, against the plain loop on one."""
    (images := home / title).mkdir()
    for number in range(count):
        (images / f"{number}.jpg").symlink_to(Path(files[number % len(files)]).resolve())
    plain = f"{PLAIN}\nimport glob\nanswer = opened({folder!r}, 1)\n"
    plain += f"for file in glob.glob({json.dumps(f'{images}/*')}): print(file, *answer(file), sep=',')"
    ours = "-m", "tersa", "predict", folder, images, "--threads", THREADS
    gains = np.array([run(python, "-c", plain)[0] / run(python, *ours)[0] for _ in range(3)])
    print(f"| `tersa predict`, {count:,} files, {title} | {median_estimate(gains):.2f} times the speed of one core |")


def enlarged(files, home):
    """With noise, or they would compress, and so decode, as no photo does."""
    for number, file in enumerate(files):
        pixels = np.asarray(Image.open(file).resize(LARGE)) + np.random.default_rng(number).normal(
            0, 3, (*LARGE[::-1], 1)
        )
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(home / f"{number}.jpg", quality=90)
    return sorted(map(str, home.glob("*.jpg")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("images", type=Path)
    parser.add_argument("--files", type=int, default=15_000)
    parser.add_argument("--python", default=sys.executable, help="that of a server's install, for the new processes")
    arguments = parser.parse_args()
    folder = arguments.folder
    small = sorted(str(file) for file in arguments.images.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    with tempfile.TemporaryDirectory() as scratch:
        large = enlarged(small[:8], home := Path(scratch))
        print("| Door | Against plain Pillow and ONNX Runtime |\n|---|---|")
        in_one_process(folder, small[:400], "small")
        in_one_process(folder, large, "12 MP")
        start_up(arguments.python, folder, small[0])
        command(arguments.python, folder, small, arguments.files, home, "small")
        command(arguments.python, folder, large, arguments.files // 150, home, "12 MP")


if __name__ == "__main__":
    main()
