"""What folders from `tersa speedup` lose on blurred, darkened and compressed images.

    python benchmarks/degraded.py MODEL LABELLED_IMAGES PLAIN FOLDER...

PLAIN was made with --no-draft. The drop is in points of top-1, against the original on the same degraded images.
"""

import argparse
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter
from unseen import read_images

import tersa
from tersa.graph.session import Session
from tersa.kinds import resolve
from tersa.measure.intervals import difference_estimate


def as_jpeg(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


CHANGES = {
    "Blurred, radius 1": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "Blurred, radius 2": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "At 70% brightness": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "At 40% brightness": lambda image: ImageEnhance.Brightness(image).enhance(0.4),
    "JPEG quality 10": lambda image: as_jpeg(image, 10),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("plain", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    original, plain = Session(resolve(arguments.model).export()), tersa.load(arguments.plain)
    models = {folder.name: tersa.load(folder) for folder in arguments.folders}

    print("| Images | Folder | Answered by a draft | Drop | More than with --no-draft |\n|---|---|---|---|---|")
    for name, change in CHANGES.items():
        images = read_images(arguments.images, plain.spec, count=arguments.count, change=change)
        before, without = (
            images.outputs(run, 4, name).argmax(-1) == images.labels for run in (original, plain.session)
        )
        for folder, model in models.items():
            logits, drafted = map(np.concatenate, zip(*map(model.route, images.batches(8, name)), strict=True))
            right = logits.argmax(-1) == images.labels
            drop, more = (difference_estimate(other, right).times(100) for other in (before, without))
            print(f"| {name} | {folder} | {drafted.mean():.0%} | {drop:.1f} | {more:.1f} |", flush=True)


if __name__ == "__main__":
    main()
