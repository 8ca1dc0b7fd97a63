"""Damaged label and config files: each reads, or raises our own error."""

import random
import re
import shutil

import pytest
from helpers import SAVED, write, write_pictures, write_shapes

import tersa
from tersa.data.boxes.examples import read_scenes
from tersa.data.boxes.listing import BoxListing
from tersa.data.examples import read_examples
from tersa.jobs.study.design import read_design
from tersa.training.recipe import Options, read_recipe

ODD = [b"", b"0", b"-1", b"0.5", b"1e999", b"NaN", b"nan", b"9" * 30, b"null", b"true", b"[]", b"{}", b"[[]]", b'""']
ODD += [
    b'"x"',
    b'"../.."',
    b'"~x"',
    b'"\\u0000"',
    b"\0",
    b"\xff",
    b"\n",
    b",",
    b'"',
    b"<",
    b"&",
    b"[",
    b"*a",
    b"x" * 300,
]
TRIALS = 150
SPLITS = {"train": range(2), "val": [100]}
STUDY = """title = "t"
seeds = [0, 1]
[base]
model = "uniform_t"
data = "."
[grid]
epochs = [1, 2]
[variants]
a = {}
b = { attention = "mha", baseline = "a" }
"""


def table(folder):
    write_pictures(folder, [f"{number}.png" for number in range(4)])
    rows = "file,label,split\n0.png,a,train\n1.png,b,train\n2.png,a,val\n3.png,b,val\n"
    return write(folder / "labels.csv", rows), lambda: read_examples(folder)


def boxes(kind, name):
    def prepare(folder):
        return write_shapes(folder, kind, SPLITS) / name, lambda: read_scenes(BoxListing(folder), masks=kind == "coco")

    return prepare


def study(folder):
    return (file := write(folder / "study.toml", STUDY)), lambda: read_design(file)


def recipe(folder):
    file = write(folder / "recipe.toml", 'format_version = 1\nepochs = 3\nteacher = "t"\nmixup = 0.5\nclca = true\n')
    return file, lambda: Options.checked(read_recipe(file))


def manifest(folder):
    copy = shutil.copytree(SAVED / "format-2", folder / "model")
    return copy / "tersa.json", lambda: tersa.load(copy, runtime="torch")


READERS = {
    "table": table,
    "voc": boxes("voc", "Annotations/0.xml"),
    "voc split": boxes("voc", "ImageSets/Main/train.txt"),
    "coco": boxes("coco", "annotations/instances_val2017.json"),
    "yolo": boxes("yolo", "labels/train/0.txt"),
    "yolo names": boxes("yolo", "data.yaml"),
    "study": study,
    "recipe": recipe,
    "manifest": manifest,
}


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_raises_no_other_error(name, tmp_path):
    file, read = READERS[name](tmp_path)
    clean, chance, refused = file.read_bytes(), random.Random(0), 0
    # Strings, words and numbers; and, overlapping those, the innermost lists.
    places = [found.span(found.lastindex or 0) for found in re.finditer(rb'"[^"\n]*"|[\w./-]+|(?=(\[[^][]*]))', clean)]
    read()
    for _ in range(TRIALS):
        start, end = chance.choice(places)
        file.write_bytes(clean[:start] + chance.choice(ODD) + clean[end:])
        try:
            read()
        except tersa.TersaError:
            refused += 1
    assert refused
