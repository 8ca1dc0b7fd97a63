"""Tersa's lead over the fastest int8 peer, on every kind of model, from one machine.

    python benchmarks/suite.py DATA HOME [--rows NAME...] [--release CHECKOUT]

HOME keeps the models, the folders and the figures, so a stopped run goes on. With --release, the folders of another
checkout are made and timed beside these.
"""

import argparse
import json
from itertools import groupby
from pathlib import Path

from cells_models import decoder_segmenter
from speedup import CALIBRATION_IMAGES, COLUMNS, THREADS, Comparison, print_table, quiet
from suite_home import HERE, lay_out_images, make_model, python
from suite_rows import ROWS, model_of
from unseen import private_report, search_images, unseen_images

import tersa
from tersa.kinds import resolve
from tersa.models.devices import torch_threads

MAP_CALIBRATION_IMAGES = 12  # as a peer's calibration holds all of its maps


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
