"""The same labelled images, kept as each tool keeps them."""

import csv
import io
import json
import tempfile
from pathlib import Path

import pytest
from helpers import write
from hypothesis import given, settings
from hypothesis import strategies as st

import tersa
from tersa import TersaError
from tersa.data.dataset import UNLABELLED
from tersa.data.listing import Listing

CLASSES = ["tabby, tabby cat", "target", "café au lait"]
FOLDERS = [
    ("train", "test"),
    ("training_set", "test_set"),
    ("seg_train/seg_train", "seg_test/seg_test"),
    ("Train2017", "eval"),
]


def table(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


# Each takes one split's (stem, class) pairs, and gives its files: an image's content is None.
def class_folders(split, folder, items):
    return {f"{folder}/{CLASSES[label]}/{stem}.jpg": None for stem, label in items}


def flat(folder, items):
    return {f"{folder}/{stem}.jpg": None for stem, _ in items}


def hub_csv(split, folder, items):
    rows = [("file_name", "caption", "label"), *((f"{stem}.jpg", "a, b", CLASSES[label]) for stem, label in items)]
    return flat(folder, items) | {f"{folder}/metadata.csv": table(rows)}


def hub_jsonl(split, folder, items):
    lines = [json.dumps({"label": label, "file_name": f"{stem}.jpg", "objects": {"a": [1]}}) for stem, label in items]
    return flat(folder, items) | {f"{folder}/metadata.jsonl": "\n".join(lines)}


def kaggle(split, folder, items):
    rows = [("id", "breed"), *((stem, CLASSES[label]) for stem, label in items)]
    dummy = table([("id", "breed"), *((stem, CLASSES[0]) for stem, _ in items)])
    return flat(f"{split}_images", items) | {f"{split}Labels.csv": table(rows), "sample_submission.csv": dummy}


def pandas(split, folder, items):
    rows = [("", "image", "label"), *((row, stem, float(label)) for row, (stem, label) in enumerate(items))]
    return flat(split, items) | {f"{split}/labels.csv": "\ufeff" + table(rows, ";")}


def roboflow(split, folder, items):
    rows = [(f"{stem}.jpg", *(int(label == index) for index in (2, 0, 1, None))) for stem, label in items]
    header = "filename", CLASSES[2], CLASSES[0], CLASSES[1], "Unlabeled"
    return flat(folder, items) | {f"{folder}/_classes.csv": table([header, *rows])}


def caffe(split, folder, items):
    lines = "".join(f"{stem}.jpg {label}\r\n" for stem, label in items)
    return flat(folder, items) | {f"{split}.txt": lines}


def caffe_with_names(split, folder, items):
    lines = "".join(f"{folder}/{stem}.jpg {2 - label}\n" for stem, label in items)
    return flat(folder, items) | {f"{split}.txt": lines, "classes.txt": "\n".join(CLASSES[::-1])}


def caffe_and_folders(split, folder, items):
    lines = "".join(f"{folder}/{CLASSES[label]}/{stem}.jpg {label}\n" for stem, label in items)
    return class_folders(split, folder, items) | {f"{split}.txt": lines}


def annotations(split, folder, items):
    rows = [("class", "path"), *((CLASSES[label], f"C:\\data\\{folder}\\{stem}.JPG") for stem, label in items)]
    return flat(folder, items) | {f"annotations/{split}.tsv": table(rows, "\t")}


LAYOUTS = [
    class_folders,
    hub_csv,
    hub_jsonl,
    kaggle,
    pandas,
    roboflow,
    caffe,
    caffe_with_names,
    caffe_and_folders,
    annotations,
]
STEMS = st.sampled_from([*map(str, range(9)), "a b", "x,y", "é", "IMG_01", "cat.7"])
ITEMS = st.dictionaries(STEMS, st.integers(0, 2), min_size=3, max_size=8).map(lambda own: list(own.items()))


def lay_out(folder, files):
    for name, content in files.items() if isinstance(files, dict) else dict.fromkeys(files).items():
        write(folder / name, "").write_bytes((content or "").encode())
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=15)
@given(train=ITEMS, test=ITEMS, folders=st.sampled_from(FOLDERS), wrapper=st.sampled_from(["", "archive/"]))
def test_any_layout_gives_the_same_labels_and_splits(layout, train, test, folders, wrapper):
    files = layout("train", folders[0], train) | layout("test", folders[1], test)
    with tempfile.TemporaryDirectory() as root:
        found = Listing(lay_out(Path(root), {wrapper + name: own for name, own in files.items()})).matched(CLASSES)
    expected = {(split, *item) for split, items in (("train", train), ("test", test)) for item in items}
    assert set(zip(found.splits, (Path(name).stem for name in found.names), found.labels, strict=True)) == expected
    assert found.source.startswith(f"Labels: {len(expected)} of {len(expected)} images")


def labels(folder, files, classes=("cat", "dog")):
    return Listing(lay_out(folder, files)).matched(classes)


NUMBERED = dict.fromkeys(["0.jpg", "1.jpg", "2.jpg"])


@pytest.mark.parametrize(
    "text",
    [
        ",file,label\n0,2,dog\n1,1,dog\n2,0,cat",
        "Unnamed: 0,id,label\n0,2,dog\n1,1,dog\n2,0,cat",
        ",bild,art\n0,2,dog\n1,1,dog\n2,0,cat",
        "id,image,label\n0,2,dog\n1,1,dog\n2,0,cat",
        ",0,1\n0,2.jpg,dog\n1,1.jpg,dog\n2,0.jpg,cat",
        "label,image\n1,2.0\n1,1.0\n0,0.0",
        "image,label\n2,dog\nimage,label\n1,dog\n0,cat",
        "file,label\n1,2,dog\n2,1,dog\n3,0,cat",
        "file,label\n2,1.000e+00\n1,1.000e+00\n0,0.000e+00",
        "level_0,image,level\n0,2,dog\n1,1,dog\n2,0,cat",
        "id,breed\n2,dog\n1,dog\n0,cat",
        "filename,cat,dog\n2,0,1\n1,0,1\n0,1,0",
    ],
)
def test_a_header_decides_before_the_contents(tmp_path, text):
    decoys = dict.fromkeys(["image.png", "label.png", "cat.png"])
    assert labels(tmp_path, NUMBERED | decoys | {"labels.csv": text}).labels == [0, 1, 1] + [UNLABELLED] * 3


def test_a_column_named_level_is_no_row_number(tmp_path):
    with pytest.raises(tersa.TersaError, match="could hold the labels: 'level', 'eye'"):
        labels(tmp_path, NUMBERED | {"labels.csv": "image,level,eye\n2,1,left\n1,1,right\n0,0,left"})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (NUMBERED | {"train.csv": "0,2,dog\n1,1,dog\n2,0,cat"}, "in column 1 or in column 2"),
        (
            NUMBERED | {"train.csv": "0.jpg,cat", "metadata.csv": "0.jpg,dog"},
            r"'cat' in .*train.csv, and 'dog' in .*metadata",
        ),
        (
            {"cat/a.jpg": None, "dog/b.jpg": None, "train.csv": "a.jpg,dog\nb.jpg,cat"},
            "class folders or from train.csv",
        ),
        (NUMBERED | {"train.txt": "0.jpg 1\n1.jpg 2", "classes.txt": "cat\ndog"}, "the numbers count from 1"),
        (NUMBERED | {"_classes.csv": "filename,cat,dog\n0.jpg,1,1"}, "both 'cat' and 'dog'.*--task multilabel"),
    ],
)
def test_two_readings_are_both_named(tmp_path, files, message):
    with pytest.raises(TersaError, match=message):
        labels(tmp_path, files)


def test_numbers_that_may_count_from_one_are_not_used(tmp_path):
    found = labels(tmp_path, NUMBERED | {"train.txt": "0.jpg 1\n1.jpg 1\n2.jpg 2"})
    assert found.labels == [UNLABELLED] * 3 and "Either they count from 1" in found.notes[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("answers.csv", "file,label\ncat/a.jpg,dog\ndog/b.jpg,dog"),
        ("metadata.csv", "file_name,text\ncat/a.jpg,a dog\ndog/b.jpg,a cat"),
        ("train.csv", "image,age,site\na,1,x\nb,2,y"),
        ("train.csv", ",file,label\n1,a,\n0,b,"),
        ("_classes.csv", "filename,cat,dog\na,1,n/a\nb,0,1"),
        ("metadata.parquet", "PAR1"),
        ("labels.xlsx", "PK"),
        ("photos.json", '{"a.jpg": 1, "b.jpg": 0}'),
    ],
)
def test_a_file_that_looks_like_labels_and_is_not_used_is_named(tmp_path, name, content):
    found = labels(tmp_path, {"cat/a.jpg": None, "dog/b.jpg": None, name: content})
    assert found.labels == [0, 1] and found.notes[0].startswith(f"{name} looks like labels, but was not used")


def test_notes_and_captions_are_not_taken_for_labels(tmp_path):
    notes = {"test.txt": "try it", "README.txt": "See a.jpg\nfor\nan example", "cat/a.txt": "a cat", "x.json": "{}"}
    found = labels(tmp_path, {"cat/a.jpg": None, "dog/b.jpg": None} | notes)
    assert (found.labels, found.notes) == ([0, 1], [])


def test_a_label_means_the_photo_and_not_its_raw_twin(tmp_path):
    assert labels(tmp_path, {"a.DNG": None, "a.jpg": None, "labels.csv": "a,dog"}).labels == [UNLABELLED, 1]


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        ("training_set/a/1 training_set/b/2 test_set/a/3 single_prediction/4", ["a", "a", "b"]),
        ("bullet_train/x/1 car/y/2", ["bullet_train", "car"]),
        ("test1/1 test2/2", ["test1", "test2"]),
        ("train/train/1 train/car/2 val/train/3", ["car", "train", "train"]),
    ],
)
def test_the_classes_to_train_are_never_the_splits(tmp_path, files, classes):
    listing = Listing(lay_out(tmp_path, [f"{name}.jpg" for name in files.split()]))
    assert sorted(filter(None, listing.labelling().single())) == classes


def test_a_table_that_is_passed_finds_the_images_beside_its_folder(tmp_path):
    lay_out(tmp_path, {"images/a.jpg": None, "annotations/mine.csv": "a,dog"})
    assert "pass it in place of the folder" in Listing(tmp_path).matched(["cat", "dog"]).notes[0]
    assert Listing(tmp_path / "annotations/mine.csv").matched(["cat", "dog"]).labels == [1]
