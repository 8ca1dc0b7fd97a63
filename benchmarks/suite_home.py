"""The images and the models that the benchmarks keep in their home folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from suite_rows import TRAINED, true_labels

HERE = Path(__file__).parent
GIVEN_PHOTOS = 350  # of 500, for an embedding; the others stay unseen


def python(*arguments, source=None):
    environment = os.environ | ({"PYTHONPATH": str(source / "src")} if source else {})
    subprocess.run([sys.executable, *map(str, arguments)], env=environment, check=True, stdout=sys.stderr)


def copy_images(folder, files):
    if not folder.exists():
        for name, file in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / name)


def lay_out_images(data, home):
    home.mkdir(parents=True, exist_ok=True)
    if not (home / "data").exists():
        (home / "data").symlink_to(data.resolve())
    photos = np.random.default_rng(0).permutation(sorted(data.glob("photos/*/*")))
    for name, some in {
        "photos": photos,
        "some-photos": photos[:GIVEN_PHOTOS],
        "other-photos": photos[GIVEN_PHOTOS:],
    }.items():
        copy_images(home / name, {file.name: file for file in some})
    leaves = {f"{label}/{name}": data / "leaves-unlabelled" / name for name, label in true_labels(home).items()}
    copy_images(home / "other-leaves", leaves)
    for folder, splits in {"given": ["train", "val"], "test": ["test"]}.items():
        copy_images(home / "boxes" / folder, dict(cells_with_boxes(data / "cells", splits)))


def cells_with_boxes(cells, splits):
    for split in splits:
        for name in (cells / f"ImageSets/Main/{split}.txt").read_text().split():
            yield f"{split}/{name}.jpg", cells / f"JPEGImages/{name}.jpg"
            yield f"{split}/{name}.xml", cells / f"Annotations/{name}.xml"


def make_model(name, data, home):
    if (home / (name := name.partition("/")[0])).exists():  # the cells' models are made together
        return
    if name == "leaves-vit":
        python(data / "models/merge.py", home / name)
    elif name == "cells":
        python(HERE / "cells_models.py", data / "cells", home / name)
    elif name in TRAINED:
        backbone, images, *options = TRAINED[name]
        python("-m", "tersa", "train", backbone, data / images, "-o", home / name, *options, "--resume")
