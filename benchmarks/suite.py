"""Tersa's lead over the fastest int8 peer, on every kind of model, from one machine.

    python benchmarks/suite.py DATA HOME [--rows NAME...] [--release CHECKOUT]

HOME keeps the models, the folders and the figures, so a stopped run goes on. With --release, the folders of another
checkout are made and timed beside these.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
from cells_models import decoder_segmenter
from speedup import CALIBRATION_IMAGES, COLUMNS, THREADS, Comparison, print_table, quiet
from suite_rows import ROWS, TRAINED, model_of, true_labels
from unseen import private_report, search_images, unseen_images

import tersa
from tersa.kinds import resolve
from tersa.models.devices import torch_threads

HERE = Path(__file__).parent
GIVEN_PHOTOS = 350  # of 500, for an embedding; the others stay unseen
MAP_CALIBRATION_IMAGES = 12  # as a peer's calibration holds all of its maps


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


def make_folder(name, home, place, source):
    if ROWS[name].resumes:
        make_folder(ROWS[name].resumes, home, place, source)
    if not (place / name).exists():
        place.mkdir(exist_ok=True)
        python(HERE / "suite_rows.py", home, name, place / name, source=source)
    return place / name


def command_cost(folder):
    file = Path(f"{folder}.work/command.json")
    return "{minutes:.1f} min, {gb:.1f} GB".format(**json.loads(file.read_text())) if file.exists() else ""


def measure(names, home, sources):
    """The rows of one model, which share its peers."""
    folders = {
        name: [make_folder(name, home, home / place, source) for place, source in sources.items()] for name in names
    }
    first, (model, options) = folders[names[0]][0], model_of(ROWS[names[0]], home)
    spec = tersa.load(first).spec
    count = MAP_CALIBRATION_IMAGES if len(spec.output_shape) > 1 else CALIBRATION_IMAGES
    calibration = search_images(home / ROWS[names[0]].images, spec, private_report(first), count)
    in_pytorch = decoder_segmenter(home / "cells") if ROWS[names[0]].model == "cells/decoder" else model
    comparison = Comparison(resolve(in_pytorch, spec.preprocess, task=options.get("task")).original(), calibration)
    for name, (ours, *others) in folders.items():
        row = ROWS[name]
        images = unseen_images(row.unseen and home / row.unseen, home / row.images, spec, private_report(ours))
        rows = comparison.rows([ours, *others], images)
        for folder, figures in rows.items():
            figures["command"] = command_cost(folder)
            Path(f"{folder}.work/figures.json").write_text(json.dumps(figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("home", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--release", type=Path)
    arguments = parser.parse_args()
    quiet()
    home, sources = arguments.home, {"now": None} | ({"release": arguments.release} if arguments.release else {})
    lay_out_images(arguments.data, home)

    def figures(place, name):
        return home / place / f"{name}.work/figures.json"

    missing = [name for name in arguments.rows if not all(figures(place, name).exists() for place in sources)]
    for model, names in groupby(missing, lambda name: ROWS[name].model):
        make_model(model, arguments.data, home)
        measure(list(names), home, sources)
    for place in sources:
        rows = {f"{ROWS[name].title} ({name})": json.loads(figures(place, name).read_text()) for name in arguments.rows}
        print(f"\n{place.capitalize()}:")
        print_table(rows, COLUMNS | {"command": "The command"})


if __name__ == "__main__":
    with torch_threads(THREADS):
        main()
